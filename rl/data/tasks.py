"""Holding many tasks in little memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Iterator

import numpy as np

from rl.core.errors import UserError, describe
from rl.core.types import Task
from rl.data import likeness

_KEYS = np.dtype([(name, np.uint64) for name in likeness.Keys._fields])


class TaskSet:
    """One split of one environment. Tasks wait in a temporary file, so their size costs no memory."""

    def __init__(self, keep_repeats: bool = False) -> None:
        self._file = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._numbers: dict[str, int] = {}
        self._offsets = array("Q", [0])
        self._keys = array("Q")
        self._repeats: Counter[str] | None = Counter() if keep_repeats else None
        self.ids: list[str] = []
        self.removed: Counter[str] = Counter()
        """How many tasks were left out, by reason."""

    def add(self, task: Task) -> None:
        try:
            packed = pickle.dumps((task.messages, dict(task.data), task.origin, task.tools))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UserError(
                f"{task.place} cannot be sent to workers: {describe(error)}\nKeep Task.data to plain values."
            ) from error
        task_id = task.id
        if task_id in self._numbers:
            self._require_same(task)
            if self._repeats is None:
                self.removed["exact duplicates"] += 1
                return
            self._repeats[task_id] += 1
            task_id += f"#{self._repeats[task_id] + 1}"
        self._numbers[task_id] = len(self._offsets) - 1
        self._offsets.append(self._offsets[-1] + self._write(packed))
        self._keys.extend(likeness.keys(task))
        self.ids.append(task_id)

    def _write(self, packed: bytes) -> int:
        try:
            return self._file.write(packed)
        except OSError as error:
            raise UserError(
                f"Tasks cannot be stored in {tempfile.gettempdir()}: {error.strerror}.\n"
                "Set TMPDIR to a folder with room for the data."
            ) from error

    def _require_same(self, task: Task) -> None:
        first = self[task.id]
        if likeness.contents(first) != likeness.contents(task):
            raise UserError(
                f"{task.place} has the id {task.id!r}, and so has a different task ({first.place}).\n"
                "Give each task its own id."
            )

    @property
    def likeness(self) -> np.ndarray:
        """Each task's `likeness.Keys`, in the order of `ids`."""
        return np.frombuffer(self._keys, _KEYS)

    def remove(self, chosen: np.ndarray, reason: str) -> None:
        """Leaves out the tasks where `chosen` is true."""
        if not chosen.any():
            return
        for index in np.flatnonzero(chosen):
            del self._numbers[self.ids[index]]
        self._keys = array("Q", self.likeness[~chosen].tobytes())
        self.ids = list(self._numbers)
        self.removed[reason] += int(chosen.sum())

    def __getitem__(self, task_id: str) -> Task:
        number = self._numbers[task_id]
        start, end = self._offsets[number : number + 2]
        self._file.flush()
        messages, data, origin, tools = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return Task(task_id, messages, data, origin, tools=tools)

    def __contains__(self, task_id: str) -> bool:
        return task_id in self._numbers

    def __iter__(self) -> Iterator[Task]:
        return (self[task_id] for task_id in self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def sample(self, count: int) -> list[Task]:
        """The same `count` tasks whatever the run's seed, so that runs can be compared."""
        chosen = np.random.default_rng(0).permutation(len(self))[:count]
        return [self[self.ids[index]] for index in sorted(chosen)]
