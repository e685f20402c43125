"""Saying how far a long read has come."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_EVERY_S = 5.0


def with_progress(items: Iterable[T], label: str, noun: str = "rows") -> Iterator[T]:
    """On standard error, which leaves standard output to results."""
    due = time.monotonic() + _EVERY_S
    for count, item in enumerate(items, 1):
        yield item
        if time.monotonic() > due:
            print(f"{label}: {count:,} {noun} so far", file=sys.stderr, flush=True)
            due = time.monotonic() + _EVERY_S
