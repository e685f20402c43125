"""Choosing an engine or a worker for each group."""

from collections import Counter
from collections.abc import Hashable, Iterable


class Router:
    """Picks the least loaded, counting a group less against one that is using the same prefix, and so has it cached.

    All of a group's calls stay on one engine.
    """

    def __init__(self) -> None:
        self._load: dict[str, int] = {}
        self._ended: Counter[str] = Counter()  # Episodes of open groups that no longer load their engine.
        self._users: dict[Hashable, Counter[str]] = {}

    @property
    def busy(self) -> int:
        return len(self._load)

    def assign(self, candidates: Iterable[str], episodes: int, prefix: Hashable = None) -> str:
        load, users = self._load, self._users.setdefault(prefix, Counter())
        bonus, ended = 0 if prefix is None else episodes + 0.5, self._ended

        def cost(name: str) -> float:
            active = load.get(name, 0) - ended.get(name, 0)
            return max(1, active - bonus * (name in users)) if active else 0  # No cache is worth an idle engine.

        name = min(candidates, key=cost)
        load[name] = load.get(name, 0) + episodes
        users[name] += 1
        return name

    def observe(self, name: str, requests: int) -> None:
        """The engine's own count. Without it, a group with one slow episode left would weigh as much as a new one."""
        self._ended[name] = max(0, self._load.get(name, 0) - requests)

    def release(self, name: str, episodes: int, prefix: Hashable = None) -> None:
        self._ended[name] = max(0, self._ended[name] - episodes)
        counts: tuple[tuple[dict[str, int], int], ...] = ((self._load, episodes), (self._users[prefix], 1))
        for counter, amount in counts:
            counter[name] -= amount
            if not counter[name]:
                del counter[name]
        if not self._users[prefix]:
            del self._users[prefix]
