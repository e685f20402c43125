"""Where a whole run's time went, and which key would save most of it."""

from collections.abc import Iterable
from typing import Any

from rl.runs.analysis import balance
from rl.runs.folder import RunFolder
from rl.runs.storage.spans import timeline_rows

Row = dict[str, Any]

_STEADY = 50  # The last steps, whose balance is judged.
_MUCH = 0.25
_TRAINING, _WAITING, _WRITING = "training", "waiting for batches", "publishing weights and writing episodes"
_BETWEEN, _STARTING = "between steps", "starting"


def account_for_time(run: RunFolder, metrics: list[Row]) -> tuple[str, str]:
    """A sentence with the shares of the learner's time, and a remedy, which may be empty."""
    whole_s = max(row["elapsed_s"] for row in (metrics[-1], *run.rows("evals")))
    shares = _shares(metrics, whole_s)
    largest_first = sorted(shares.items(), key=lambda item: -item[1])
    text = "Time: " + ", ".join(f"{share:.0%} {what}" for what, share in largest_first if share >= 0.005) + "."
    # An evaluation runs beside training and holds up sampling, so much of it counts as waiting above.
    evaluating = min(1.0, _seconds(timeline_rows(run, lambda step: True, "evaluating"), "evaluating") / whole_s)
    if evaluating >= 0.005:
        text += f" Evaluations ran during {evaluating:.0%} of it."
    steady = metrics[1:][-_STEADY:] or metrics  # The first step waits for the start-up.
    grading = _grading_share(run, steady) if shares[_WAITING] > _MUCH else 0.0
    if grading > 0.5:  # It slows evaluations down too.
        return text, f"Grading takes {grading:.0%} of a group's time: raise grading.processes or grading.workers."
    if evaluating > _MUCH:
        return text, "To evaluate less, raise eval.every or lower eval.tasks."
    return text, _remedy(shares, steady, run)


def _shares(metrics: list[Row], whole_s: float) -> dict[str, float]:
    start_up_s = max(0.0, metrics[0]["elapsed_s"] - metrics[0]["step_s"])
    steps_s, trained_s, waited_s = (sum(row[key] for row in metrics) for key in ("step_s", "train_s", "wait_s"))
    seconds = {
        _TRAINING: trained_s,
        _WAITING: waited_s,
        _WRITING: max(0.0, steps_s - trained_s - waited_s),
        _BETWEEN: max(0.0, whole_s - start_up_s - steps_s),
        _STARTING: start_up_s,
    }
    return {what: own / sum(seconds.values()) for what, own in seconds.items()}


def _seconds(timeline: Iterable[Row], kind: str) -> float:
    return sum(ended - began for row in timeline for own, _, began, ended in row["spans"] if own == kind)


def _grading_share(run: RunFolder, rows: list[Row]) -> float:
    timeline = list(timeline_rows(run, lambda step: step >= rows[0]["step"]))
    grading_s = _seconds(timeline, "grading")
    return grading_s / (grading_s + _seconds(timeline, "sampling")) if grading_s else 0.0


def _remedy(shares: dict[str, float], rows: list[Row], run: RunFolder) -> str:
    if shares[_BETWEEN] > _MUCH:
        return "Between steps, a run saves, evaluates or restarts. To pause less, raise checkpoint.every or eval.every."
    if shares[_WRITING] > _MUCH:
        return "To write less, set episodes.format=compact or episodes.max_groups. To send less, use learner.lora."
    if not all("held_s" in row for row in rows):  # It trains on rows, and has no engine to wait for.
        return "To train faster, add learner.ranks." if shares[_TRAINING] > _MUCH else ""
    if not run.holds_policy():  # It only samples data.
        return "To sample faster, add rollout.engines." if shares[_WAITING] > _MUCH else ""
    is_shared = balance.shares_processors(run.info())
    verdict, sentence = balance.advice(rows, is_shared)
    remedy = f"From step {rows[0]['step']} on, {sentence[0].lower()}{sentence[1:]}"
    if is_shared and verdict in ("shared", "turns"):
        remedy += " To go faster, give rollout.engines and learner.ranks GPUs of their own."
    return remedy
