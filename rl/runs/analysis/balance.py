"""Which side of a run is waiting for the other, and what to change."""

from collections.abc import Sequence
from typing import Any

WINDOW = 10
_MUCH = 0.3


def shares_processors(info: dict[str, Any]) -> bool:
    """Whether the engines and the learner of the run with this `run.json` compete for the same ones."""
    return bool(info.get("shares_gpus")) or info.get("device") == "cpu"


def share(rows: Sequence[dict[str, Any]], key: str) -> float:
    """Of these steps' time. Earlier releases could count more idle time than a step had."""
    return min(1.0, sum(row[key] for row in rows) / sum(row["step_s"] for row in rows))


def advice(rows: Sequence[dict[str, Any]], shared: bool) -> tuple[str, str]:
    """A verdict on these lines of metrics, and its explanation. `shared` is whether both use the same processors."""
    waiting, held, idle = (share(rows, key) for key in ("wait_s", "held_s", "engine_idle_s"))
    if held > _MUCH:
        verdict, change = "stale", "Slow episodes hold back batches that are ready: raise rollout.max_staleness."
    elif waiting > _MUCH and idle > _MUCH and max(row["groups_ready"] + row["groups_running"] for row in rows) == 0:
        verdict, change = "turns", "They take turns: raise rollout.max_staleness." * (not shared)
    elif waiting > _MUCH and idle > _MUCH and waiting + idle > 1.1:
        verdict, change = "grading", "Grading holds both up: raise grading.processes or grading.workers."
    elif shared:
        verdict, change = "shared", "They share processors, so waiting costs little."
    elif waiting > _MUCH:
        verdict, change = (
            "sampling",
            "Sampling is the limit: add rollout.engines, or env_workers if environments compute.",
        )
    elif idle > _MUCH:
        verdict, change = "training", "Training is the limit: add learner.ranks, or use fewer engines."
    else:
        verdict, change = "balanced", "They are in balance."
    return verdict, f"The learner waited {waiting:.0%} of the time, and the engines {idle:.0%}. {change}".strip()
