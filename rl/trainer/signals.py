"""Turning Ctrl-C and SIGTERM into an orderly stop."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_on_signals(announce: Callable[[str], None]) -> Iterator[asyncio.Event]:
    """The first signal sets the event, so that the step in hand is finished and saved. A second cancels this task."""
    stop, loop, task = asyncio.Event(), asyncio.get_running_loop(), asyncio.current_task()
    if threading.current_thread() is not threading.main_thread():  # Python delivers signals to no other.
        yield stop
        return
    unanswered = 0

    def respond() -> None:
        nonlocal unanswered
        unanswered = 0
        if stop.is_set() and task:
            task.cancel()
        else:
            announce("Stopping after the current step. Press Ctrl-C again to stop without saving.")
            stop.set()

    def on_signal(*_: object) -> None:
        nonlocal unanswered
        unanswered += 1
        if unanswered > 1:  # Under the local runtime, a plugin that hangs holds up the loop itself.
            raise KeyboardInterrupt
        loop.call_soon_threadsafe(respond)

    before = {number: signal.signal(number, on_signal) for number in _SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
