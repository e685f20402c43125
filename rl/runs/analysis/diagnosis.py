"""What a run's own figures say needs attention, and which key to change."""

from collections.abc import Iterator
from statistics import fmean, median
from typing import Any, NamedTuple

from rl.runs.analysis.time_account import account_for_time
from rl.runs.folder import RunFolder

Row = dict[str, Any]

_STRETCH = 10  # Steps.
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
    "turns": ("the limit on turns", "envs.{env}.max_turns, or for a harness envs.{env}.max_calls"),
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
    recipe = run.recipe()
    # Newest first. A limit or a tie that the run has outgrown needs no change, but a failure was trained on.
    stretches = [_Stretch(metrics[max(0, end - _STRETCH) : end]) for end in range(len(metrics), 0, -_STRETCH)]
    ties = _tied_shares(stretches[0], recipe) if _learns_from_differences(run, recipe) else {}
    return [
        *_failures(stretches, recipe, run.rows("events")),
        *_tools(stretches[0]),
        *_tied_groups(stretches[0], ties, recipe),
        *_entropy(metrics, are_most_tied=bool(ties) and fmean(ties.values()) > 0.5),
        *_cut_off(stretches[0], recipe),
        *_held_out(run.rows("evals")),
        *_spike(metrics, recipe),
        Finding("time", *account_for_time(run, metrics), {"view": "time"}),
    ]


def played_episodes(rows: list[Row], recipe: Row) -> int:
    """All in which failures were counted. Lines from before `played_episodes` leave out those of dropped groups."""
    size = recipe.get("algorithm", {}).get("group_size", 0)

    def estimate(row: Row) -> int:
        return row.get("episodes", 0) + max(row.get("failed_episodes", 0), size * row.get("dropped_groups", 0))

    return sum(row.get("played_episodes") or estimate(row) for row in rows)


class _Stretch:
    """A few steps' lines of metrics."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        first, self.last = rows[0]["step"], rows[-1]["step"]
        self.where = f"In step {first}" if first == self.last else f"In steps {first} to {self.last}"
        self.episodes = {"view": "episodes", "stepFrom": first, "stepTo": self.last}

    def total(self, key: str) -> float:
        return sum(row.get(key) or 0 for row in self.rows)

    def by_env(self, key: str) -> dict[str, list[Any]]:
        """The values under a key that has one for each environment in a step."""
        values: dict[str, list[Any]] = {}
        for row in self.rows:
            for env, value in row.get(key, {}).items():
                values.setdefault(env, []).append(value)
        return values


def _failures(stretches: list[_Stretch], recipe: Row, events: list[Row]) -> Iterator[Finding]:
    # Lines from before `grader_errors` have only `reply_faults`.
    grader_key = "grader_errors" if "grader_errors" in stretches[0].rows[-1] else "reply_faults"
    if found := _latest_failing(stretches, grader_key, recipe):
        stretch, share = found
        text = f"{stretch.where}, a grader failed on {share:.0%} of the episodes."
        remedy = "Try the grader on those episodes with `rl grade`. If it runs out of time, raise its timeout_s."
        example = _example(events, "The grader", stretch)
        yield Finding("grader", text + example, remedy, stretch.episodes | {"flag": "grader error"})
    if found := _latest_failing(stretches, "env_errors", recipe):
        stretch, share = found
        text = f"{stretch.where}, the environment failed in {share:.0%} of the episodes."
        remedy = "To stop at the first failure, add strict=true."
        example = _example(events, "The environment", stretch)
        yield Finding("environment", text + example, remedy, stretch.episodes | {"flag": "environment error"})


def _latest_failing(stretches: list[_Stretch], key: str, recipe: Row) -> tuple[_Stretch, float] | None:
    """The newest stretch in which too many episodes are counted under this key, with their share."""
    for stretch in stretches:
        share = min(1.0, stretch.total(key) / max(1, played_episodes(stretch.rows, recipe)))
        if share >= _FAILING:
            return stretch, share
    return None


def _tools(recent: _Stretch) -> Iterator[Finding]:
    """Only lately, since a model that has learnt to write its calls needs no help."""
    share = recent.total("tool_errors") / max(1, recent.total("tool_calls"))
    if share > _TOOLS_FAILING:
        text = f"{recent.where}, {share:.0%} of the tool calls failed."
        remedy = "Read the tools' results: either a tool is broken, or the model cannot yet write a call."
        yield Finding("tools", text, remedy, recent.episodes | {"text": "Error:"})


def _example(events: list[Row], whose: str, stretch: _Stretch) -> str:
    """The last new kind of failure up to these steps, without what its event says became of the episode."""
    texts = [event["text"] for event in events if event["kind"] == "failure" and event["step"] <= stretch.last]
    own = [text.partition(". The episode")[0] for text in texts if text.startswith(whose)]
    return f" {own[-1]}." if own else ""


def _learns_from_differences(run: RunFolder, recipe: Row) -> bool:
    """A critic's advantages, like a teacher's, need no difference within the group."""
    algorithm = recipe.get("algorithm", {})
    is_rl = run.stage_use() == "rl" and "command" not in run.info()
    return is_rl and not algorithm.get("critic") and algorithm.get("group_size", 1) > 1


def _tied_shares(recent: _Stretch, recipe: Row) -> dict[str, float]:
    """By environment. Lines from before `tied_share` count all environments together, under an empty name."""
    if shares := recent.by_env("tied_share"):
        return {env: fmean(own) for env, own in shares.items()}
    return {"": min(1.0, recent.total("tied_groups") / (recipe["algorithm"]["groups_per_step"] * len(recent.rows)))}


def _tied_groups(recent: _Stretch, shares: dict[str, float], recipe: Row) -> Iterator[Finding]:
    for env, share in shares.items():
        if share < _TIED:
            continue
        how_many = "all groups" if share == 1 else f"{share:.0%} of the groups"
        text = f"{recent.where}, {how_many}{f' of {env}' if env else ''} were tied. A tied group teaches nothing."
        look = recent.episodes | {"env": env, "flag": "tied group"}
        if recipe["algorithm"].get("refill"):  # The rewards in the metrics are then those of the other groups.
            remedy = "They were sampled only to be replaced. Use tasks that the model solves some of the time."
            yield Finding("tied", text, remedy, recent.episodes | {"env": env, "flag": "dropped"})
            continue
        reward = fmean(means["reward"] for means in recent.by_env("envs").get(env) or recent.rows)
        if reward <= 0.1:
            remedy = "Run `rl check --rewards`. If the grader is right, use easier tasks or raise algorithm.group_size."
        elif reward >= 0.9:
            remedy = "If the tasks are solved, use harder ones, or set algorithm.refill=true to replace tied groups."
        else:
            remedy = "Check that the grader tells replies apart. If they are all alike, raise rollout.temperature."
        yield Finding("tied", text, f"The mean reward was {reward:.3g}. {remedy}", look)


def _cut_off(recent: _Stretch, recipe: Row) -> Iterator[Finding]:
    for env, own in recent.by_env("envs").items():
        # Lines from before `endings` have only `truncated`.
        endings = [means.get("endings") or {"length": means.get("truncated", 0)} for means in own]
        has_budget = recipe.get("envs", {}).get(env, {}).get("max_tokens")
        for ending, (limit, key) in _LIMITS.items():
            share = fmean(shares.get(ending, 0) for shares in endings)
            if share < _CUT_OFF:
                continue
            keys = f"envs.{env}.max_tokens or {key}" if ending == "length" and has_budget else key.format(env=env)
            text = f"{recent.where}, {share:.0%} of the episodes of {env} were cut off at {limit}."
            remedy = f"They are graded as they stand. If they need more room, raise {keys}."
            yield Finding("cut off", text, remedy, recent.episodes | {"env": env, "ending": ending})


def _entropy(metrics: list[Row], are_most_tied: bool) -> Iterator[Finding]:
    values = [row["sampled_entropy"] for row in metrics if row.get("sampled_entropy") is not None]
    if len(values) < 2 * _ENTROPY_STEPS:
        return
    at_first, now = fmean(values[:_ENTROPY_STEPS]), fmean(values[-_ENTROPY_STEPS:])
    # Entropy falls in any run that learns. A smaller fall counts only if little is left, or replies no longer differ.
    if now < at_first / 10 or (now < at_first / 3 and (now < 0.1 or are_most_tied)):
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
            has_tasks = "mean_tokens" in last  # A stage's own score is of rows or of a teacher.
            look = {"view": "tasks", "env": env, "before": best["step"]} if has_tasks else {"view": "curves"}
            yield Finding("held-out", text, "`rl select` chooses the best of the steps that were kept.", look)


def _spike(metrics: list[Row], recipe: Row) -> Iterator[Finding]:
    algorithm = recipe.get("algorithm", {})
    # With every group tied, only a KL or entropy term has a gradient, and beside that any signal is a spike.
    all_tied = -1 if algorithm.get("critic") else algorithm.get("groups_per_step", -1)
    trained = [row for row in metrics if row.get("grad_norm") and row.get("tied_groups") != all_tied]
    if len(trained) < _STRETCH:
        return
    at = max(range(len(trained)), key=lambda number: trained[number]["grad_norm"])
    # Against its neighbours, since the norm may drift by as much over a run.
    usual = median(row["grad_norm"] for row in trained[max(0, at - _STRETCH) : at + _STRETCH + 1])
    step, norm = trained[at]["step"], trained[at]["grad_norm"]
    if norm > _SPIKE * usual:
        text = f"At step {step} the gradient norm was {norm:.3g}, against about {usual:.3g} around it."
        look = {"view": "episodes", "stepFrom": step, "stepTo": step} if "reward" in trained[at] else {"view": "curves"}
        yield Finding("spike", text, "If spikes recur, lower learner.lr.", look)
