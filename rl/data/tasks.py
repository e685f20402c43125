"""Holding many tasks in little memory."""

import pickle
from collections import Counter
from collections.abc import Iterator

import numpy as np

from rl.core.errors import UserError, describe
from rl.core.types import Task


class TaskSet:
    """One split of one environment. Tasks are kept pickled, at under half their size as objects."""

    def __init__(self) -> None:
        self._packed: dict[str, bytes] = {}
        self.ids: list[str] = []
        self.removed: Counter[str] = Counter()
        """How many tasks were left out, by reason."""

    def add(self, task: Task) -> None:
        if task.id in self._packed:
            if (first := self[task.id]) != task:
                raise UserError(
                    f"{task.place} has the id {task.id!r}, and so has a different task ({first.place}).\n"
                    "Give each task its own id."
                )
            self.removed["exact duplicates"] += 1
            return
        try:
            self._packed[task.id] = pickle.dumps((task.messages, dict(task.data), task.origin))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UserError(
                f"{task.place} cannot be sent to workers: {describe(error)}\nKeep Task.data to plain values."
            ) from error
        self.ids.append(task.id)

    def __getitem__(self, task_id: str) -> Task:
        return Task(task_id, *pickle.loads(self._packed[task_id]))

    def __contains__(self, task_id: str) -> bool:
        return task_id in self._packed

    def __iter__(self) -> Iterator[Task]:
        return (self[task_id] for task_id in self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def sample(self, count: int) -> list[Task]:
        """The same `count` tasks whatever the run's seed, so that runs can be compared."""
        chosen = np.random.default_rng(0).permutation(len(self))[:count]
        return [self[self.ids[index]] for index in sorted(chosen)]
