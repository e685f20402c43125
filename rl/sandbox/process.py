"""Talking to a command in any sandbox, within limits on time and output."""

import os
import select
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, NoReturn, Protocol

from rl.core.errors import InfrastructureError

_TICK_S = 0.05
_LONGEST_TICK_S = 0.5  # Hundreds of slow commands may be waited for at once.
_LONGEST_COMMAND = 32_000  # At four bytes each, what the kernel takes as one argument.
_CHUNK = 1 << 16


class LimitExceeded(Exception):
    """A command in a sandbox took too long or printed too much, and was killed. The command is to blame."""


class Handle(Protocol):
    """The part of `subprocess.Popen` that is used."""

    stdin: IO[bytes] | None
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None

    def wait(self, timeout: float | None = None) -> int: ...
    def kill(self) -> None: ...


Launch = Callable[[list[str]], Handle]


def launched(launch: Launch, command: Sequence[str]) -> Handle:
    if sum(map(len, command)) > _LONGEST_COMMAND or any("\0" in word for word in command):
        raise LimitExceeded(f"it passed the limit of {_LONGEST_COMMAND:,} characters in a command, or holds a null")
    try:
        return launch(list(command))
    except OSError as error:
        raise InfrastructureError(f"The sandbox could not start {command[0]}: {error}") from error


class Process:
    """A running command. `timeout_s` bounds the total time spent waiting for it."""

    def __init__(self, handle: Handle, timeout_s: float, output_mb: float) -> None:
        assert handle.stdin and handle.stdout and handle.stderr, "a sandbox must give a command three pipes"
        self._handle, self._stdin, self._stdout, self._stderr = handle, handle.stdin, handle.stdout, handle.stderr
        self._timeout_s, self._output_mb = timeout_s, output_mb
        self._waited_s, self._printed, self._aborted = 0.0, 0, False
        self._unsent, self._output, self._errors = bytearray(), bytearray(), bytearray()
        self._open = {self._stdout.fileno(): self._output, self._stderr.fileno(): self._errors}
        os.set_blocking(self._stdin.fileno(), False)

    def write(self, data: bytes) -> None:
        """Queues input, which is sent while `readline` or `finish` waits."""
        self._unsent += data

    def readline(self) -> bytes:
        """The next whole line of standard output, or b"" if there will be none."""
        searched = 0
        while (end := self._output.find(b"\n", searched)) < 0:
            searched = len(self._output)
            if not self._advance():
                return b""
        line = bytes(self._output[: end + 1])
        del self._output[: end + 1]
        return line

    def finish(self) -> tuple[int, bytes, bytes]:
        """Ends the input and waits. Gives the exit status, the unread output and standard error."""
        while self._unsent and self._advance():
            pass
        self._unsent.clear()
        self._stdin.close()
        while self._advance():
            pass
        while (status := self._status(self._tick_s)) is None:
            self._waited_s += self._tick_s
            self._require_time()
        self.close()
        return status, bytes(self._output), bytes(self._errors)

    def close(self) -> None:
        """Kills the command if it is still running."""
        if self._stdout.closed:
            return
        self._handle.kill()
        self._open.clear()
        for pipe in (self._stdin, self._stdout, self._stderr):
            pipe.close()
        self._status(_TICK_S)

    def abort(self) -> None:
        """From any thread: makes the one that is waiting for the command end it."""
        self._aborted = True

    @property
    def _tick_s(self) -> float:
        return max(_TICK_S, min(_LONGEST_TICK_S, self._waited_s / 4, self._timeout_s - self._waited_s))

    def _require_time(self) -> None:
        if self._waited_s > self._timeout_s or self._aborted:
            self._exceed(f"time limit of {self._timeout_s:g} s")

    def _status(self, wait_s: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._handle.wait(wait_s)
        return None

    def _advance(self) -> bool:
        """Moves some bytes. False once no more can come."""
        if not self._open:
            return False
        self._require_time()
        started, poller = time.monotonic(), select.poll()
        for descriptor in self._open:
            poller.register(descriptor, select.POLLIN)
        if self._unsent:
            poller.register(self._stdin, select.POLLOUT)
        events = poller.poll(self._tick_s * 1000)
        for descriptor, _ in events:
            if descriptor in self._open:
                self._receive(descriptor)
            else:
                self._send(descriptor)
        self._waited_s += time.monotonic() - started
        if self._printed > self._output_mb * 2**20:
            self._exceed(f"output limit of {self._output_mb:g} MB")
        # What a command left in the background may hold its pipes open long after it has ended.
        return bool(events) or self._status(0) is None or bool(poller.poll(0))

    def _receive(self, descriptor: int) -> None:
        if data := os.read(descriptor, _CHUNK):
            self._open[descriptor] += data
            self._printed += len(data)
        else:
            del self._open[descriptor]

    def _send(self, descriptor: int) -> None:
        try:
            del self._unsent[: os.write(descriptor, self._unsent[:_CHUNK])]
        except BlockingIOError:  # The command can open its own pipe again, and fill it first.
            return
        except BrokenPipeError:  # A command need not read all of its input.
            self._unsent.clear()

    def _exceed(self, limit: str) -> NoReturn:
        self.close()
        raise LimitExceeded(f"it passed the {limit}")
