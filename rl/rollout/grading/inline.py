"""Running synchronous graders in the caller's own process, for `runtime: local`."""

import signal
import sys
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from rl.core.concurrency import outside_event_loop
from rl.core.debugging import is_debugger_attached
from rl.core.objects import copy_by_pickle
from rl.core.plugins import Plugin
from rl.core.types import Episode
from rl.rollout.grading.verdict import Fault, Verdict, call_grader


class _Stalled(BaseException):
    """Not an `Exception`, so that it passes through the grader."""


class InlinePool:
    """In place of a `ProcessPool`. A call holds up the event loop, and so does a breakpoint in it."""

    def __init__(self, plugins: dict[Any, Plugin]) -> None:
        self._graders = {key: plugin.build() for key, plugin in plugins.items()}
        self.mean_s: dict[Hashable, float] = {}
        """Stays empty, since there are no messages to save by sending a group at once."""

    async def call(self, key: Hashable, episodes: list[Episode], timeout_s: float) -> Verdict:
        try:
            with _computing_at_most(timeout_s), _remarking_after(timeout_s, key), outside_event_loop():
                return call_grader(self._graders[key], copy_by_pickle(episodes))
        except _Stalled:
            return Fault.stall(timeout_s)

    def close(self) -> None:
        """It holds no process."""


@contextmanager
def _computing_at_most(seconds: float) -> Iterator[None]:
    """Counts this thread's processor time, of which a waiting debugger uses none. Only the main thread gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    deadline = time.thread_time() + seconds

    def check(*_: object) -> None:
        left = deadline - time.thread_time()
        if left <= 0:
            raise _Stalled
        signal.setitimer(signal.ITIMER_VIRTUAL, max(left, 0.01))  # The timer also counted the other threads.

    before = signal.signal(signal.SIGVTALRM, check)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@contextmanager
def _remarking_after(seconds: float, key: Hashable) -> Iterator[None]:
    """A grader that waits cannot be told from one that some debugger holds, so it is pointed out and left alone."""
    thread = threading.get_ident()

    def remark() -> None:
        frame = sys._current_frames()[thread]
        if not is_debugger_attached():
            place = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
            text = f"has passed its timeout_s of {seconds:g} s, at {place}. Pressing Ctrl-C twice ends the run."
            print(f"Warning: the grader {key[-1] if isinstance(key, tuple) else key} {text}", file=sys.stderr)

    timer = threading.Timer(seconds, remark)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
