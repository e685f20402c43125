"""Letting a user's `Curriculum` pick an environment's tasks."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any, overload

from rl.core.api import Curriculum
from rl.core.errors import UserError, describe
from rl.core.plugins import Plugin
from rl.core.types import Draw, Task, derive_seed
from rl.data.tasks import TaskSet


class _Tasks(Sequence[Task]):
    """A list of tasks that reads each one only when it is asked for."""

    def __init__(self, tasks: TaskSet) -> None:
        self._tasks = tasks

    def __len__(self) -> int:
        return len(self._tasks)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return [self._tasks[task_id] for task_id in self._tasks.ids[index]]
        return self._tasks[self._tasks.ids[index]]


class OwnCurriculum:
    """Makes draws of the plugin's picks, and names it in any error that it raises."""

    def __init__(self, plugin: Plugin, env: str, tasks: TaskSet, seed: int) -> None:
        self._key, self._env, self._tasks, self._seed = f"envs.{env}.curriculum", env, tasks, seed
        kind = plugin.load()
        if not (isinstance(kind, type) and issubclass(kind, Curriculum)):
            raise UserError(f"{self._key}: {plugin.use} is not a curriculum.\nName a subclass of rl.Curriculum.")
        if (kind.state is Curriculum.state) != (kind.restore is Curriculum.restore):
            raise UserError(
                f"{self._key}: with only one of `state` and `restore`, a resume would forget.\nDefine both."
            )
        self._use, self._curriculum = plugin.use.rpartition(":")[2], plugin.build()
        self._picks: Counter[str] = Counter()
        self._total = 0

    def draw(self, step: int, first_epoch: int) -> Draw:
        """A task's epoch counts its picks, so that each draw has its own seed and its own line in the ledger."""
        rng = random.Random(derive_seed(self._seed, "curriculum", self._env, self._total))
        task = self._call("pick", _Tasks(self._tasks), step, rng)
        if not isinstance(task, Task) or task.id not in self._tasks:
            raise UserError(f"{self._key}: pick returned {task!r:.200}.\nReturn one of the tasks that it was given.")
        draw = Draw(self._env, task.id, first_epoch + self._picks[task.id])
        self._picks[task.id] += 1
        self._total += 1
        return draw

    def record(self, task: Task, rewards: list[float]) -> None:
        self._call("record", task, rewards)

    def state(self) -> dict[str, Any]:
        try:
            # As text, since the plugin goes on changing its state while the checkpoint is written.
            saved = json.dumps(self._call("state"))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{self._key}: its state is not JSON: {error}.\nReturn only dicts, lists, strings and numbers."
            ) from error
        return {"picks": dict(self._picks), "use": self._use, "state": saved}

    def restore(self, state: dict[str, Any]) -> None:
        self._picks = Counter(state["picks"])
        self._total = self._picks.total()
        if state["use"] == self._use:  # Another class could not read it, and starts afresh.
            self._call("restore", json.loads(state["state"]))

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._curriculum, method)(*arguments)
        except Exception as error:
            raise UserError(f"{self._key}: {method} failed: {describe(error)}\nCorrect it.") from error
