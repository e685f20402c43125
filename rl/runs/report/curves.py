"""Every figure of every step, as columns. Nothing is averaged here, since a spike is what people look for."""

import itertools
from collections import deque

from rl.runs.analysis import balance
from rl.runs.monitoring.callback import Row, numbers
from rl.runs.report.index import rounded

_SHORTEST_S = 1e-6


def curves(metrics: list[Row]) -> Row:
    """Three choices of x, and each figure's values. A value is None at a step that does not have it."""
    by_step = [numbers(row) | _shares(row) for row in metrics]
    for figures, speed in zip(by_step, _speeds(metrics), strict=True):
        figures["tokens_per_s"] = speed
    keys = dict.fromkeys(itertools.chain.from_iterable(by_step))
    return {
        "step": [row["step"] for row in metrics],
        "seconds": [round(row["elapsed_s"], 3) for row in metrics],
        "tokens": list(itertools.accumulate(map(_tokens, metrics))),
        "values": {key: [_short(figures.get(key)) for figures in by_step] for key in keys},
    }


def _tokens(row: Row) -> int:
    """Those that were sampled, or in a stage that samples none, those that were trained."""
    return row.get("completion_tokens") or row["trained_tokens"]


def _shares(row: Row) -> dict[str, float]:
    step_s = max(row["step_s"], _SHORTEST_S)
    return {f"{key}_share": min(1.0, row[key] / step_s) for key in ("wait_s", "engine_idle_s") if key in row}


def _speeds(metrics: list[Row]) -> list[float]:
    """Over the last few steps, since one step may find its batch ready and take no time."""
    tokens: deque[int] = deque(maxlen=balance.WINDOW)
    seconds: deque[float] = deque(maxlen=balance.WINDOW)
    speeds = []
    for row in metrics:
        tokens.append(_tokens(row))
        seconds.append(row["step_s"])
        speeds.append(sum(tokens) / max(sum(seconds), _SHORTEST_S))
    return speeds


def _short(value: float | None) -> float | None:
    """Counts stay exact."""
    return rounded(value) if isinstance(value, float) else value
