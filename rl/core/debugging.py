"""What lets a debugger stop a run under `runtime: local` without any deadline passing."""

import asyncio
import signal
import sys
import threading
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rl.core.concurrency import run_to_completion

T = TypeVar("T")

_LONGEST_TICK_S = 1.0
_prompt = threading.RLock()
_at_prompt = threading.Event()


class PausingEventLoop(asyncio.SelectorEventLoop):
    """Its clock stands still while the loop is held up, and while pdb waits on another thread.

    Every deadline of a run is on this clock. It need not know what holds the loop, so any debugger will do.
    """

    def __init__(self) -> None:
        self._clock = self._read_at = time.monotonic()
        super().__init__()
        self._keep_ticking()

    def _keep_ticking(self) -> None:
        """An idle loop would otherwise look like one that is held up."""
        self.call_later(_LONGEST_TICK_S / 2, self._keep_ticking)

    def time(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        if not _at_prompt.is_set():
            self._clock += min(self._read_at - before, _LONGEST_TICK_S)
        return self._clock


@contextmanager
def _watching_pdb() -> Iterator[None]:
    """Synchronous tools run on threads, which must take turns at the one prompt."""
    import pdb

    interaction = pdb.Pdb.interaction
    has_quit = False

    def one_at_a_time(debugger: pdb.Pdb, frame: Any, *rest: Any) -> None:
        nonlocal has_quit
        with _prompt:
            if has_quit:
                debugger.set_continue()
                return
            _at_prompt.set()
            try:
                interaction(debugger, frame, *rest)
            finally:
                _at_prompt.clear()
            if frame and debugger.quitting:
                # pdb would raise an error in the plugin, which would count against the reply and be trained on.
                has_quit, debugger.quitting = True, False
                signal.raise_signal(signal.SIGINT)

    pdb.Pdb.interaction = one_at_a_time  # type: ignore[assignment]
    try:
        yield
    finally:
        pdb.Pdb.interaction = interaction  # type: ignore[method-assign]


def is_debugger_attached() -> bool:
    """Whether pdb is at its prompt, or the debugger of VS Code or PyCharm is loaded."""
    return _at_prompt.is_set() or "pydevd" in sys.modules


def run_plugins(work: Coroutine[Any, Any, T], debuggable: bool) -> T:
    """Runs work that may call a user's code."""
    if not debuggable:
        return run_to_completion(work)
    with _watching_pdb():
        return run_to_completion(work, PausingEventLoop)
