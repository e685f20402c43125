"""Letting synchronous tools use a sqlite connection that `setup` opened.

`setup` runs on the event loop. Synchronous tools run on threads of their own, so that a slow one holds up no other
episode and the calls of one turn run side by side. Python's sqlite refuses a connection on any other thread than the
one that opened it, although the library does its own locking. That check can be turned off only at the opening.
"""

import functools
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

WRONG_THREAD_REMEDY = (
    "runs on a thread of its own, and uses a sqlite connection from another. "
    "Open that with sqlite3.connect in setup, or with check_same_thread=False"
)
_CHECK_POSITION = 4  # Of `check_same_thread` among the arguments.
_SERIALISED = 3  # The `threadsafety` at which threads may share a connection.

_in_setup = ContextVar("in_setup", default=False)


class _SharedCursor(sqlite3.Cursor):
    """Python asks whether a transaction is open and then begins one. Another thread must not come between the two."""

    connection: "_SharedConnection"

    def execute(self, *arguments: Any) -> Any:
        with self.connection.lock:
            return super().execute(*arguments)

    def executemany(self, *arguments: Any) -> Any:
        with self.connection.lock:
            return super().executemany(*arguments)


class _SharedConnection(sqlite3.Connection):
    """One whose statements take turns."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.lock = threading.RLock()

    def cursor(self, factory: Any = _SharedCursor) -> Any:
        return super().cursor(factory)

    def execute(self, *arguments: Any) -> Any:
        return self.cursor().execute(*arguments)

    def executemany(self, *arguments: Any) -> Any:
        return self.cursor().executemany(*arguments)

    def commit(self) -> None:
        with self.lock:
            super().commit()


@functools.cache
def _install() -> None:
    connect = sqlite3.connect

    @functools.wraps(connect)
    def connect_for_tools(*arguments: Any, **options: Any) -> sqlite3.Connection:
        if _in_setup.get() and len(arguments) <= _CHECK_POSITION:
            options.setdefault("check_same_thread", False)
            options.setdefault("factory", _SharedConnection)
            options.setdefault("cached_statements", 0)  # Two threads must not be handed the same statement.
        return connect(*arguments, **options)

    sqlite3.connect = connect_for_tools  # type: ignore[assignment]


@contextmanager
def connections_for_any_thread() -> Iterator[None]:
    """It changes only what this task opens meanwhile."""
    if sqlite3.threadsafety == _SERIALISED:
        _install()
    token = _in_setup.set(True)
    try:
        yield
    finally:
        _in_setup.reset(token)


def is_wrong_thread(error: Exception) -> bool:
    return isinstance(error, sqlite3.ProgrammingError) and "same thread" in str(error)
