"""Background work whose failures reach whoever is waiting."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class BackgroundTasks:
    """Waits here have no deadline of their own: each ends with a task, and each task has one."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()
        self.closing = False

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self.fail(None if task.cancelled() else task.exception())

    def fail(self, error: BaseException | None) -> None:
        """As if a task had ended with this error."""
        self._failure = self._failure or error
        self.notify()

    def notify(self) -> None:
        self._changed.set()

    def raise_failure(self) -> None:
        """The first failure of any task, if there has been one."""
        if self._failure:
            raise self._failure

    async def until(self, condition: Callable[[], object]) -> None:
        """Returns once `condition()` holds, or raises the first failure of any task."""
        while True:
            self.raise_failure()
            if condition():
                return
            self._changed.clear()
            await self._changed.wait()

    async def failure(self) -> None:
        """Raises the first failure of any task."""
        await self.until(lambda: False)

    async def close(self) -> None:
        self.closing = True
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=10)
