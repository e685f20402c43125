"""What may start, and what trains next. Plain Python with no I/O, clock or Ray.

A group begun on the weights of step `s` must train by the time the learner has completed
`s + max_staleness` steps; that is its due step. Groups are admitted only while every one of them can
still meet its due step, and batches take the earliest due first. So a slow group makes the learner
wait, and is never thrown away for being stale.
"""

from collections import Counter, deque
from collections.abc import Hashable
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

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def ready(self) -> int:
        return sum(map(len, self._ready.values()))

    def room(self, policy_step: int) -> int:
        """How many groups may start now on the weights of `policy_step`."""
        batches = min(policy_step + self.max_staleness + 1, self._steps) - self.taken
        return max(0, batches * self._size - self._held.total())

    def start(self, group: K, policy_step: int) -> None:
        assert self.room(policy_step) and group not in self._running
        self._running[group] = due = policy_step + self.max_staleness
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
        if chosen.total() < self._size or not self._can_wait(self._held - chosen):
            return None
        batch = [self._ready[due].popleft() for due in chosen.elements()]
        self._ready = {due: groups for due, groups in self._ready.items() if groups}
        self._held -= chosen
        self.taken += 1
        return batch

    def _can_wait(self, left: Counter[int]) -> bool:
        """Whether these groups all fit into later batches in time."""
        count = 0
        for due in sorted(left):
            count += left[due]
            if count > (due - self.taken) * self._size:
                return False
        return True
