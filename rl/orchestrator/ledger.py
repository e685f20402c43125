"""The account of every draw: open, trained, or dropped with a reason."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from rl.core.types import Draw
from rl.data.mixture import Mixture


def ledger_line(draw: Draw, dropped: str | None) -> dict[str, Any]:
    """A line of the run's `ledger.jsonl`."""
    return {**draw._asdict(), "outcome": "dropped" if dropped else "trained", "reason": dropped}


class Ledger:
    """A draw stays open until a step records its outcome. Those open at a checkpoint come first on resuming."""

    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self._open: dict[Draw, None] = {}
        self._again: deque[Draw] = deque()

    def draw(self, weights: Mapping[str, float], step: int = 0) -> Draw:
        if self._again:
            return self._again.popleft()
        draw = self._mixture.draw(weights, step)
        while draw in self._open:  # A curriculum picked it, and was removed at a resume.
            draw = self._mixture.draw(weights, step)
        self._open[draw] = None
        return draw

    def claim(self, draw: Draw) -> None:
        """Marks a restored draw as taken up, because its group was saved too."""
        self._again.remove(draw)

    def close(self, draw: Draw, dropped: str | None = None) -> dict[str, Any]:
        del self._open[draw]
        return ledger_line(draw, dropped)

    def state(self) -> dict[str, Any]:
        return {"mixture": self._mixture.state(), "open": list(self._open)}

    def restore(self, state: dict[str, Any]) -> None:
        self._mixture.restore(state["mixture"])
        self._open = dict.fromkeys(Draw(*draw) for draw in state["open"])
        self._again = deque(self._open)
