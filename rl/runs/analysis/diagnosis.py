"""What a run's own figures say needs attention, and which key to change."""

from collections.abc import Iterator
from statistics import fmean, median
from typing import Any, NamedTuple

from rl.runs.analysis.time_account import account_for_time
from rl.runs.folder import RunFolder

Row = dict[str, Any]

_RECENT = 10  # Steps. What a run has since recovered from needs no change.
_TIED = 0.8
_CUT_OFF = 0.25
_FAILING = 0.05
_TOOLS_FAILING = 0.5
_ENTROPY_STEPS = 3
_SPIKE = 10.0
# For each way in which an episode is cut short, what ran out and the key that gives more.
_LIMITS = {
    "length": ("the length limit", "rollout.max_new_tokens"),
    "context": ("the end of the context", "rollout.max_seq_len"),
    "turns": ("the limit on turns", "envs.{env}.max_turns"),
    "time": ("the time limit", "envs.{env}.time_limit_s"),
}


class Finding(NamedTuple):
    """`look` is the state of the report's page that shows the evidence."""

    kind: str
    text: str
    remedy: str
    look: Row

    @property
    def is_problem(self) -> bool:
        return self.kind != "time"


def diagnose(run: RunFolder, metrics: list[Row]) -> list[Finding]:
    """The problems, gravest first, and then where the time went. `metrics` are the run's, which the caller has read."""
    if not metrics:
        return []
    recent = _Recent(metrics[-_RECENT:])
    return [
        *_failures(recent, run.rows("events")),
        *_tied_groups(recent, run.recipe(), run.info()),
        *_cut_off(recent),
        *_entropy(metrics),
        *_held_out(run.rows("evals")),
        *_spike(metrics),
        Finding("time", *account_for_time(run, metrics), {"view": "time"}),
    ]


class _Recent:
    """The last steps' lines of metrics."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        first, last = rows[0]["step"], rows[-1]["step"]
        self.where = f"In step {last}" if first == last else f"In steps {first} to {last}"
        self.episodes = {"view": "episodes", "stepFrom": first, "stepTo": last}

    def total(self, key: str) -> float:
        return sum(row.get(key) or 0 for row in self.rows)


def _failures(recent: _Recent, events: list[Row]) -> Iterator[Finding]:
    played = max(1, recent.total("episodes") + recent.total("failed_episodes"))
    # Lines from before these counts have only `reply_faults`.
    grader_errors = sum(row.get("grader_errors", row.get("reply_faults")) or 0 for row in recent.rows)
    traceback = "The report's events have the first failure. " * any(event["kind"] == "failure" for event in events)
    if (share := min(1, grader_errors / played)) >= _FAILING:
        text = f"{recent.where}, a grader failed on {share:.0%} of the episodes."
        remedy = f"{traceback}Correct the grader, or if it ran out of time, raise its timeout_s."
        yield Finding("grader", text, remedy, recent.episodes | {"flag": "grader error"})
    if (share := min(1, recent.total("env_errors") / played)) >= _FAILING:
        text = f"{recent.where}, the environment failed in {share:.0%} of the episodes."
        remedy = f"{traceback}To debug it, add runtime=local and a breakpoint."
        yield Finding("environment", text, remedy, recent.episodes | {"flag": "environment error"})
    if (share := recent.total("tool_errors") / max(1, recent.total("tool_calls"))) > _TOOLS_FAILING:
        text = f"{recent.where}, {share:.0%} of the tool calls failed."
        remedy = "Read the tools' results: either a tool is broken, or the model cannot yet write a call."
        yield Finding("tools", text, remedy, recent.episodes | {"text": "Error:"})


def _tied_groups(recent: _Recent, recipe: Row, info: Row) -> Iterator[Finding]:
    algorithm = recipe.get("algorithm", {})
    is_rl = all(stage["use"] == "rl" for stage in recipe.get("stages", {}).values()) and "command" not in info
    # A critic's advantages, like a teacher's, need no difference within the group.
    if not is_rl or algorithm.get("critic") or algorithm.get("group_size", 1) == 1 or not recent.total("episodes"):
        return
    share = min(1.0, recent.total("tied_groups") / (algorithm["groups_per_step"] * len(recent.rows)))
    if share < _TIED:
        return
    reward = recent.total("reward") / len(recent.rows)
    how_many = "all groups" if share == 1 else f"{share:.0%} of the groups"
    text = f"{recent.where}, {how_many} were tied, at a mean reward of {reward:.3g}. A tied group teaches nothing."
    if reward <= 0.1:
        remedy = "Test the grader with `rl check --rewards`. Then use easier tasks, or raise algorithm.group_size."
    elif reward >= 0.9:
        remedy = "If the tasks are solved, use harder ones, or set algorithm.refill=true to replace tied groups."
    else:
        remedy = "Raise rollout.temperature or algorithm.group_size, or set algorithm.refill=true."
    yield Finding("tied", text, remedy, recent.episodes | {"flag": "tied group"})


def _cut_off(recent: _Recent) -> Iterator[Finding]:
    for env in dict.fromkeys(env for row in recent.rows for env in row.get("envs", ())):
        own = [row["envs"][env] for row in recent.rows if env in row.get("envs", ())]
        # Lines from before `endings` have only `truncated`.
        endings = [means.get("endings") or {"length": means.get("truncated", 0)} for means in own]
        for ending, (limit, key) in _LIMITS.items():
            share = fmean(shares.get(ending, 0) for shares in endings)
            if share >= _CUT_OFF:
                text = f"{recent.where}, {share:.0%} of the episodes of {env} were cut off at {limit}."
                remedy = f"They are graded as they stand. If they need more room, raise {key.format(env=env)}."
                yield Finding("cut off", text, remedy, recent.episodes | {"env": env, "ending": ending})


def _entropy(metrics: list[Row]) -> Iterator[Finding]:
    values = [row["sampled_entropy"] for row in metrics if row.get("sampled_entropy") is not None]
    if len(values) < 2 * _ENTROPY_STEPS:
        return
    at_first, now = fmean(values[:_ENTROPY_STEPS]), fmean(values[-_ENTROPY_STEPS:])
    # Entropy falls in any run that learns. From a low start, though, it has less far to fall.
    if now < at_first / 10 or now < min(0.1, at_first / 3):
        text = f"Entropy fell from {at_first:.2g} to {now:.2g} nats a token, so the policy hardly explores."
        remedy = "Unless the tasks are solved, lower learner.lr, or set algorithm.entropy or algorithm.kl above 0."
        yield Finding("entropy", text, remedy, {"view": "curves", "figure": "sampled_entropy"})


def _held_out(evals: list[Row]) -> Iterator[Finding]:
    for env in dict.fromkeys(row["env"] for row in evals):
        own = [row for row in evals if row["env"] == env and None not in (row["ci_low"], row["ci_high"])]
        if not own:
            continue
        best, last = max(own, key=lambda row: row["score"]), own[-1]
        if last["ci_high"] < best["ci_low"]:
            peak = f"{best['score']:.3g} at step {best['step']}"
            text = f"The held-out score of {env} fell from {peak} to {last['score']:.3g}."
            remedy = "Read the tasks that were lost. `rl select` chooses among the steps that were kept."
            yield Finding("held-out", text, remedy, {"view": "tasks", "env": env, "before": best["step"]})


def _spike(metrics: list[Row]) -> Iterator[Finding]:
    trained = [row for row in metrics if row.get("grad_norm")]
    if len(trained) < _RECENT:
        return
    at = max(range(len(trained)), key=lambda number: trained[number]["grad_norm"])
    # Against its neighbours, since the norm may drift by as much over a run.
    usual = median(row["grad_norm"] for row in trained[max(0, at - _RECENT) : at + _RECENT + 1])
    step, norm = trained[at]["step"], trained[at]["grad_norm"]
    if norm > _SPIKE * usual:
        text = f"At step {step} the gradient norm was {norm:.3g}, against about {usual:.3g} around it."
        remedy = "Read that step's episodes. If spikes recur, lower learner.lr or rollout.max_staleness."
        yield Finding("spike", text, remedy, {"view": "episodes", "stepFrom": step, "stepTo": step})
