"""`rl select`: picking one of a run's steps by its held-out scores, and exporting it."""

import json
import math
from pathlib import Path

from rl.core.errors import RunError, UserError, nearest
from rl.runs.analysis.choice import Candidate, Choice, Goal, choose
from rl.runs.analysis.summary import task_scores
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.report.model_card import model_card, selection_table, verdict
from rl.runs.storage.files import read_lines, remove_folder, replace_folder
from rl.trainer.extraction import extract, is_adapter, kept_steps

_RECORD = "selection.json"


def select(
    run: RunFolder,
    objective: list[str],
    regressions: list[str],
    max_tokens: float | None,
    folder: Path | None,
    display: Display,
) -> None:
    """Without a folder, it only shows the choice."""
    if folder and (foreign := _foreign(folder)):
        raise UserError(
            f"{foreign} is not from an earlier selection, and would be lost.\nChoose another folder with --to."
        )
    if run.stages():
        raise UserError(
            f"{run.path} is a pipeline.\nName one of its stages' folders, or add a stage with `use: select`."
        )
    candidates = candidates_of(run)
    goal = goal_of(candidates, objective, regressions, max_tokens)
    choice = decide(candidates, goal, display)
    if folder and choice.leader:
        _export(run, candidates, goal, choice, folder)
        display.say(f"Step {choice.leader.step} and its model card are in {folder}", "green")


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


def _foreign(folder: Path) -> Path | None:
    if not folder.is_dir():
        return folder if folder.exists() else None
    ours = (
        {_RECORD, *json.loads((folder / _RECORD).read_text()).get("files", ())} if (folder / _RECORD).is_file() else ()
    )
    return next((path for path in sorted(folder.iterdir()) if path.name not in ours), None)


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


def _export(run: RunFolder, candidates: list[Candidate], goal: Goal, choice: Choice, folder: Path) -> None:
    assert choice.leader
    partial = folder.with_name(f".{folder.name}.partial")
    record = {
        "step": choice.leader.step,
        "level_with": choice.level_with,
        "objective": goal.weights,
        "max_regression": goal.max_regression,
        "max_tokens": goal.max_tokens,
        "excluded": choice.excluded,
        "evals": list(choice.leader.rows.values()),
    }
    try:
        remove_folder(partial)
        partial.mkdir(parents=True)
        extract(run, choice.leader.step, partial)
        (partial / "README.md").write_text(model_card(run, candidates, goal, choice, is_adapter(partial)))
        record["files"] = sorted(path.name for path in partial.iterdir())
        (partial / _RECORD).write_text(json.dumps(record, indent=2) + "\n")
        replace_folder(partial, folder)
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error}.\nChoose another folder with --to.") from error
    finally:
        remove_folder(partial)
