"""A few steps of a run's timeline at a time, with what the same steps' metrics say about them."""

from collections import defaultdict

from rl.runs.analysis import balance
from rl.runs.folder import RunFolder
from rl.runs.monitoring.callback import Row
from rl.runs.storage.spans import timeline_rows

WINDOW_STEPS = 8


def window_of(step: int) -> int:
    """What happened before the first step belongs to the first window."""
    return max(0, step - 1) // WINDOW_STEPS


def windows(run: RunFolder, wanted: set[int]) -> dict[int, Row]:
    rows: dict[int, list[Row]] = defaultdict(list)
    for row in run.rows("metrics"):
        if window_of(row["step"]) in wanted:
            rows[window_of(row["step"])].append(row)
    spans, is_shared = _spans(run, wanted), balance.shares_processors(run.info())
    return {
        number: {
            "first": own[0]["step"],
            "last": own[-1]["step"],
            "spans": spans.get(number) or [_training_span(row) for row in own],
            "sentence": _sentence(own, is_shared),
        }
        for number, own in rows.items()
    }


def _spans(run: RunFolder, wanted: set[int]) -> dict[int, list[Row]]:
    spans: dict[int, list[Row]] = defaultdict(list)
    for row in timeline_rows(run, lambda step: window_of(step) in wanted):
        spans[window_of(row["step"])] += row["spans"]
    return spans


def _training_span(row: Row) -> list[str | float]:
    """For a run folder without timeline.jsonl."""
    began = row["elapsed_s"] - row["step_s"] + row["wait_s"]
    return ["training", f"step {row['step']}", began, began + row["train_s"]]


def _sentence(rows: list[Row], is_shared: bool) -> str:
    if all("held_s" in row for row in rows):
        return balance.advice(rows, is_shared)[1]
    return f"The learner trained {balance.share(rows, 'train_s'):.0%} of the time."
