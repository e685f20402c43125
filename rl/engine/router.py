"""Choosing an engine or a worker for each group."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Router:
    """Picks the least loaded. All of a group's calls stay on one engine, where their prefix is cached."""

    def __init__(self) -> None:
        self._load: Counter[str] = Counter()

    @contextmanager
    def assigned(self, candidates: Iterable[str], episodes: int) -> Iterator[str]:
        name = min(candidates, key=self._load.__getitem__)
        self._load[name] += episodes
        try:
            yield name
        finally:
            self._load[name] -= episodes
