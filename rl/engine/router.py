"""Choosing an engine or a worker for each group."""

from collections import Counter
from collections.abc import Hashable, Iterable


class Router:
    """Picks the least loaded, counting a group less against one that is using the same prefix, and so has it cached.

    All of a group's calls stay on one engine.
    """

    def __init__(self) -> None:
        self._load: dict[str, int] = {}
        self._users: dict[Hashable, Counter[str]] = {}

    @property
    def busy(self) -> int:
        return len(self._load)

    def assign(self, candidates: Iterable[str], episodes: int, prefix: Hashable = None) -> str:
        load, users = self._load, self._users.setdefault(prefix, Counter())
        bonus = 0 if prefix is None else episodes + 0.5
        # An idle engine comes first, since no cache is worth leaving it so.
        name = min(candidates, key=lambda name: max(1, load[name] - bonus * (name in users)) if name in load else 0)
        load[name] = load.get(name, 0) + episodes
        users[name] += 1
        return name

    def release(self, name: str, episodes: int, prefix: Hashable = None) -> None:
        counts: tuple[tuple[dict[str, int], int], ...] = ((self._load, episodes), (self._users[prefix], 1))
        for counter, amount in counts:
            counter[name] -= amount
            if not counter[name]:
                del counter[name]
        if not self._users[prefix]:
            del self._users[prefix]
