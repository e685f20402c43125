"""Waiting for a service that graders need, instead of losing the episodes."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from rl.core.errors import RunError
from rl.core.types import Score
from rl.rollout.grading.verdict import Unreachable

Scores = list[dict[str, Score]]

_MAX_WAIT_S = 30


class OutageWaiter:
    """Groups stay open while it waits, so sampling stops at the bound on staleness, and the run pauses."""

    def __init__(self, outage_s: float, warn: Callable[[str], None]) -> None:
        self._outage_s, self._warn = outage_s, warn
        self._waiting = 0

    async def graded(self, grade: Callable[[], Awaitable[Scores]]) -> Scores:
        if not (cause := _outage(scores := await grade())):
            return scores
        if not self._waiting:
            self._warn(f"{cause}. Pausing for up to {self._outage_s:g} s (grading.outage_s).")
        deadline, wait_s = time.monotonic() + self._outage_s, 1.0
        self._waiting += 1
        try:
            while (left := deadline - time.monotonic()) > 0:
                await asyncio.sleep(min(wait_s := min(2 * wait_s, _MAX_WAIT_S), left))
                if not (cause := _outage(scores := await grade())):
                    return scores
        finally:
            self._waiting -= 1
        raise RunError(f"{cause}, for {self._outage_s:g} s.\nOnce it is back, the same command goes on.")


def _outage(scores: Scores) -> str | None:
    down = ((name, score) for named in scores for name, score in named.items() if isinstance(score, Unreachable))
    return next((f"The grader {name} is waiting for a service: {score.error}" for name, score in down), None)
