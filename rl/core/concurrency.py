"""Running an event loop, waiting for several tasks, and doing blocking work from one."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)

_WIND_UP_S = 3600


def run_to_completion(
    work: Coroutine[Any, Any, T], new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop
) -> T:
    """`asyncio.run` that also works inside a running loop, as in a notebook. That loop waits meanwhile.

    It stays on the caller's thread, because Ctrl-C, signal handlers and a debugger's prompt all need the main one.
    """
    with outside_event_loop(), asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(work)


@contextmanager
def outside_event_loop() -> Iterator[None]:
    """For blocking code on a loop's thread, which may then run a loop of its own."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)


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


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest, which may be waiting for it."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def first(work: Awaitable[T], *others: Awaitable[Any]) -> T:
    """The outcome of whichever ends first. The rest are cancelled, and have wound up when this returns."""
    tasks = [asyncio.ensure_future(call) for call in (work, *others)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(tasks)


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    ending = list(tasks)
    for task in ending:
        task.cancel()
    async with asyncio.timeout(_WIND_UP_S):
        for outcome in await asyncio.gather(*ending, return_exceptions=True):
            if isinstance(outcome, Exception):
                log.debug("A task had already failed", exc_info=outcome)


async def in_thread(work: Callable[..., T], *arguments: Any, hurry: Callable[[], object] = lambda: None) -> T:
    """A thread cannot be cancelled, so a cancellation calls `hurry` and waits, and no file is written afterwards."""
    return await to_the_end(own_thread(lambda: work(*arguments)), hurry)
