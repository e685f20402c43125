"""Background work whose failures reach whoever is waiting."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Activity:
    """Waits here have no deadline of their own: each ends with a task, and each task has one."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        self._failure = self._failure or error
        self.notify()

    def notify(self) -> None:
        self._changed.set()

    async def until(self, condition: Callable[[], object]) -> None:
        """Returns once `condition()` holds, or raises the first failure of any task."""
        while True:
            if self._failure:
                raise self._failure
            if condition():
                return
            assert self._tasks, "waiting for something that no task can bring about"
            self._changed.clear()
            await self._changed.wait()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=10)
