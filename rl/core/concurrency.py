"""Blocking work from an event loop, for hundreds of callers that mostly wait."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def own_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """A pool would queue one episode behind another's slow tool, and would hold up the process's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            # asyncio's futures refuse this one.
            future.set_exception(RuntimeError("StopIteration") if isinstance(error, StopIteration) else error)
        except SystemExit as error:
            future.set_exception(RuntimeError(f"it exited with status {error.code}"))

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


async def call_function(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Calls a function that may be sync or async, without ever blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function(**arguments)
    result = await own_thread(lambda: function(**arguments))
    return await result if inspect.isawaitable(result) else result


async def to_the_end(work: asyncio.Future[T], hurry: Callable[[], object] = lambda: None) -> T:
    """The result of work that cannot be abandoned. A cancellation calls `hurry`, and then waits for it."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
            hurry()
    if cancelled:
        raise cancelled from work.exception()
    return work.result()
