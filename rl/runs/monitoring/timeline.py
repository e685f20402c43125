"""When each part of a run was doing what."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_HELD = 10_000  # Of one kind, between two takings.
_SPREAD, _LONGEST = 48, 16  # Those that are kept of them, since a picture could not show more.

Span = tuple[str, float, float]


class Timeline:
    """Collects the spans of time for `timeline.jsonl`."""

    is_drawn = ContextVar("is_drawn", default=True)
    """False within a task whose many spans would hide the others."""

    def __init__(self) -> None:
        self._spans: dict[str, deque[Span]] = defaultdict(lambda: deque(maxlen=_HELD))

    def add(self, kind: str, who: str, began: float, ended: float) -> None:
        """Times are `time.monotonic`'s."""
        self._spans[kind].append((who, began, ended))

    @contextmanager
    def span(self, kind: str, who: str = "") -> Iterator[None]:
        began = time.monotonic()
        yield
        if self.is_drawn.get():
            self.add(kind, who, began, time.monotonic())

    def take(self, elapsed_s: float) -> list[list[Any]]:
        """The spans that ended since the last call, on the run's clock, which now reads `elapsed_s`."""
        shift, kept = elapsed_s - time.monotonic(), []
        for kind, held in self._spans.items():
            spans = sorted(held, key=lambda span: span[1] - span[2])
            for who, began, ended in spans[:_LONGEST] + spans[_LONGEST :: 1 + len(spans) // _SPREAD]:
                kept.append([kind, who, round(began + shift, 3), round(ended + shift, 3)])
        self._spans.clear()
        return kept
