"""Talking to a command in any sandbox, within limits on time and output."""

import os
import select
import subprocess
import time
from contextlib import suppress
from typing import IO, NoReturn, Protocol

_TICK_S = 0.05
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


class Process:
    """A running command. `timeout_s` bounds the total time spent waiting for it."""

    def __init__(self, handle: Handle, timeout_s: float, output_mb: float) -> None:
        assert handle.stdin and handle.stdout and handle.stderr, "a sandbox must give a command three pipes"
        self._handle, self._stdin, self._stdout, self._stderr = handle, handle.stdin, handle.stdout, handle.stderr
        self._timeout_s, self._output_mb = timeout_s, output_mb
        self._waited_s, self._printed = 0.0, 0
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
        status = self._status(max(self._timeout_s - self._waited_s, 0))
        if status is None:
            self._exceed(f"time limit of {self._timeout_s:g} s")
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

    def _status(self, wait_s: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._handle.wait(wait_s)
        return None

    def _advance(self) -> bool:
        """Moves some bytes. False once no more can come."""
        if not self._open:
            return False
        if self._waited_s > self._timeout_s:
            self._exceed(f"time limit of {self._timeout_s:g} s")
        started, poller = time.monotonic(), select.poll()
        for descriptor in self._open:
            poller.register(descriptor, select.POLLIN)
        if self._unsent:
            poller.register(self._stdin, select.POLLOUT)
        events = poller.poll(_TICK_S * 1000)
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
