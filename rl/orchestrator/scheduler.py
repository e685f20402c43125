"""What may start, and what trains next. Plain Python with no I/O, clock or Ray.

A group begun on the weights of step `s` must train by the time the learner has completed
`s + max_staleness` steps; that is its due step. Groups are admitted only while every one of them can
still meet its due step, and batches take the earliest due first. So a slow group makes the learner
wait, and is never thrown away for being stale.
"""

from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Scheduler(Generic[K]):
    """Counts running and graded groups by their due steps. A group is any hashable key."""

    def __init__(self, groups_per_step: int, max_staleness: int, steps: int, taken: int = 0) -> None:
        self._size = groups_per_step
        self.max_staleness = max_staleness
        """It may change at any time. Groups that have begun keep their due steps."""
        self._steps = steps
        self.taken = taken
        """Batches handed out so far, which is the learner's completed steps when it trains the next."""
        self._running: dict[K, int] = {}
        self._ready: dict[int, deque[K]] = {}
        self._held: Counter[int] = Counter()  # Running and ready groups, by due step.
        self._horizon = 0  # Every group that was admitted fits into the batches up to this due step.

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def running_groups(self) -> Iterable[K]:
        return self._running.keys()

    @property
    def ready(self) -> int:
        return sum(map(len, self._ready.values()))

    def room(self, policy_step: int) -> int:
        """How many groups may start now on the weights of `policy_step`."""
        batches = min(policy_step + self.max_staleness + 1, self._steps) - self.taken
        return max(0, batches * self._size - self._held.total())

    def has_place(self, oldest_step: int) -> bool:
        """Whether a group that already has tokens of that step could train in time, and every other group too."""
        return self._fit(self._held + Counter([oldest_step + self.max_staleness]), self.taken)

    def start(self, group: K, policy_step: int, oldest_step: int | None = None) -> None:
        """`oldest_step` is for a group that replays tokens, and so falls due by the oldest of those."""
        assert self.room(policy_step) and group not in self._running
        self._running[group] = due = (policy_step if oldest_step is None else oldest_step) + self.max_staleness
        self._held[due] += 1
        self._horizon = max(self._horizon, policy_step + self.max_staleness)

    def hasten(self, group: K, policy_step: int) -> None:
        """The running group will sample on the weights of `policy_step`, which may be older than `start` was told."""
        due = min(self._running[group], max(self._horizon, policy_step + self.max_staleness))
        self.drop(group)
        self._running[group] = due
        self._held[due] += 1

    def finish(self, group: K, oldest_step: int) -> None:
        """The group is graded. If it queued past an update, its oldest token is newer than was assumed."""
        due = max(self._running[group], oldest_step + self.max_staleness)
        self.drop(group)
        self._ready.setdefault(due, deque()).append(group)
        self._held[due] += 1

    def drop(self, group: K) -> None:
        """The running group will not be trained, which makes room for another."""
        self._held[self._running.pop(group)] -= 1

    def take(self) -> list[K] | None:
        """The next batch, or None if too few are ready or taking it would make a running group too stale."""
        chosen: Counter[int] = Counter()
        for due in sorted(self._ready):
            chosen[due] = min(len(self._ready[due]), self._size - chosen.total())
        if not self._may_take(chosen):
            return None
        batch = [self._ready[due].popleft() for due in chosen.elements()]
        self._count_taken(chosen)
        return batch

    def take_exactly(self, groups: Collection[K]) -> list[K] | None:
        """Like `take`, for a batch of these groups and no others."""
        wanted = set(groups)
        chosen = Counter(due for due, ready in self._ready.items() for group in ready if group in wanted)
        if chosen.total() != len(wanted) or not self._may_take(chosen):
            return None
        self._ready = {due: deque(g for g in ready if g not in wanted) for due, ready in self._ready.items()}
        self._count_taken(chosen)
        return list(groups)

    def _may_take(self, chosen: Counter[int]) -> bool:
        return chosen.total() == self._size and self._fit(self._held - chosen, self.taken + 1)

    def _count_taken(self, chosen: Counter[int]) -> None:
        self._ready = {due: groups for due, groups in self._ready.items() if groups}
        self._held -= chosen
        self.taken += 1

    def _fit(self, held: Counter[int], taken: int) -> bool:
        """Whether these groups all fit in time into the batches that follow the first `taken`."""
        count = 0
        for due in sorted(held):
            count += held[due]
            if count > (due - taken + 1) * self._size:
                return False
        return True
