"""Choosing among evaluated steps, for the method `select` and for `rl select`."""

import math

from rl.core.errors import RunError, UserError, nearest
from rl.runs.analysis.choice import Candidate, Choice, Goal, choose
from rl.runs.analysis.summary import task_scores
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.report.model_card import selection_table, verdict
from rl.runs.storage.files import read_lines
from rl.trainer.extraction import kept_steps


def decide(candidates: list[Candidate], goal: Goal, display: Display) -> Choice:
    """Shows the choice, which has a leader, or else this raises."""
    choice = choose(candidates, goal)
    display.table(selection_table(candidates, goal, choice))
    if not choice.leader:
        remedy = "Loosen those." if any(c.is_kept for c in candidates) else "Train with checkpoint.evaluated=true."
        raise RunError(f"No trained step is both kept and within the limits.\n{remedy}")
    display.say(f"\n{verdict(choice)}")
    lost = [c for c in candidates if c.step and not c.is_kept and goal.value(c) > goal.value(choice.leader)]
    if lost:
        best = max(lost, key=goal.value)
        display.warn(f"Step {best.step} scored higher, but was not kept. checkpoint.evaluated=true keeps every one.")
    return choice


def candidates_of(run: RunFolder) -> list[Candidate]:
    kept, by_step = kept_steps(run), dict[int, Candidate]()
    for row in run.rows("evals"):
        if (step := row["step"]) not in by_step:
            tasks = task_scores(read_lines(run.episodes_path(step, "eval_episodes")))
            by_step[step] = Candidate(step, {}, tasks, step in kept)
        by_step[step].rows[row["env"]] = row
    if not by_step.keys() - {0}:
        raise UserError(
            f"{run.path} has no evaluation of a trained step, so there is nothing to choose by.\n"
            "Give an environment held-out tasks, and let the run reach eval.every."
        )
    return list(by_step.values())


def goal_of(
    candidates: list[Candidate], objective: list[str], regressions: list[str], max_tokens: float | None
) -> Goal:
    """A recipe may have changed during the run, so only environments that every step has can be compared."""
    envs = [env for env in candidates[-1].rows if all(env in candidate.rows for candidate in candidates)]
    if not envs:
        raise UserError(
            "No environment was evaluated at every step.\nCompare the steps with `rl eval --model RUN@STEP`."
        )
    weights = dict(_pair("--objective", text if "=" in text else f"{text}=1", envs) for text in objective or envs)
    if not (total := sum(weights.values())):
        raise UserError("--objective: every weight is 0.\nRaise one.")
    limits: dict[str, float] = {}
    for text in sorted(regressions, key=lambda text: "=" in text):
        limits |= (
            _pair("--max-regression", item, envs) for item in ([text] if "=" in text else [f"{e}={text}" for e in envs])
        )
    if limits and candidates[0].step:
        raise UserError("--max-regression: the run has no evaluation of step 0 to measure from.\nLeave it out.")
    return Goal({env: weight / total for env, weight in weights.items()}, limits, max_tokens)


def _pair(flag: str, text: str, envs: list[str]) -> tuple[str, float]:
    env, _, number = text.rpartition("=")
    if env not in envs:
        raise UserError(f"{flag}: the run has not evaluated {env} at every step. {nearest(env, envs)}")
    try:
        if 0 <= (value := float(number)) < math.inf:
            return env, value
        raise ValueError(number)
    except ValueError as error:
        raise UserError(f"{flag}: {number!r} is not a number of 0 or more.\nAs in: {flag} {env}=0.5") from error
