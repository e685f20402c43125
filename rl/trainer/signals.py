"""Turning Ctrl-C and SIGTERM into an orderly stop."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_AGAIN_S = 0.1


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
        if unanswered <= 2:
            loop.call_soon_threadsafe(respond)
        # Under the local runtime, a plugin that hangs holds up the loop itself. So may the next episode's call of it.
        if unanswered > 1 and asyncio.current_task(loop):
            again = threading.Timer(_AGAIN_S, interrupt_if_unanswered)
            again.daemon = True
            again.start()
            raise asyncio.CancelledError  # A KeyboardInterrupt would leave the loop before the actors are ended.

    def interrupt_if_unanswered() -> None:
        if unanswered and not loop.is_closed():
            signal.pthread_kill(main_thread, signal.SIGTERM)

    main_thread = threading.get_ident()
    before = {number: signal.signal(number, on_signal) for number in _SIGNALS}
    try:
        yield stop
    finally:
        unanswered = 0
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
