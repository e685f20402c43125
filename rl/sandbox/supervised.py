"""The caller's side of a supervisor: starting one, and running commands through it."""

import marshal
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from rl.core.errors import InfrastructureError, UserError
from rl.sandbox.process import Launch
from rl.sandbox.protocol import Sandbox

_SOURCE = Path(__file__).with_name("supervisor.py").read_text()
_DEADLINE_S = 60


class _Command:
    """Stands in for a `Popen`, for a process that is the supervisor's child and not ours."""

    def __init__(self, supervisor: socket.socket, command: list[str]) -> None:
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        self.stdin: IO[bytes] | None = os.fdopen(to_stdin, "wb", 0)
        self.stdout: IO[bytes] | None = os.fdopen(from_stdout, "rb", 0)
        self.stderr: IO[bytes] | None = os.fdopen(from_stderr, "rb", 0)
        self._status, theirs = socket.socketpair()
        self._returncode: int | None = None
        descriptors = [stdin, stdout, stderr, theirs.detach()]
        try:
            socket.send_fds(supervisor, [marshal.dumps(command)], descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def wait(self, timeout: float | None = None) -> int:
        if self._returncode is None:
            poller = select.poll()
            poller.register(self._status, select.POLLIN)
            if not poller.poll(1000 * (_DEADLINE_S if timeout is None else timeout)):
                raise subprocess.TimeoutExpired("a command in the sandbox", timeout or 0)
            self._returncode = int(self._status.recv(16) or -signal.SIGKILL)
        return self._returncode

    def kill(self) -> None:
        self._status.close()
        if self._returncode is None:
            self._returncode = -signal.SIGKILL


def refuse_image(image: str | None) -> None:
    if image:
        raise UserError(
            f"This task asks for the image {image!r}, but the built-in sandboxes run none.\n"
            "Set sandbox to a plugin that starts containers, or remove the image column."
        )


@contextmanager
def supervise(
    sandbox: Sandbox, home: str, *, wrapper: Sequence[str] = (), descriptors: Sequence[int] = ()
) -> Iterator[Launch]:
    """The supervisor ends when our socket closes, which also happens if this process is killed."""
    limits = (sandbox.memory_mb * 2**20, sandbox.processes, sandbox.disk_mb * 2**20)
    with ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        process = subprocess.Popen(
            [*wrapper, sys.executable, "-I", "-S", "-c", _SOURCE, *map(str, limits)],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=descriptors,
            cwd=home,
            env=_environment(home),
            start_new_session=True,
        )
        theirs.close()
        ours.settimeout(_DEADLINE_S)
        ready = b""
        try:
            with suppress(TimeoutError):  # Reported below, with whatever it printed.
                ready = ours.recv(16)
            if ready:
                yield partial(_Command, ours)
        finally:
            ours.shutdown(socket.SHUT_RDWR)
            errors = _wait_for_end(process)
        if not ready:
            raise InfrastructureError(f"The sandbox did not start: {errors or 'it gave no reason'}")


def _wait_for_end(process: subprocess.Popen[bytes]) -> str:
    try:
        return process.communicate(timeout=_DEADLINE_S)[1].decode(errors="replace").strip()[-500:]
    except subprocess.TimeoutExpired as error:
        os.killpg(process.pid, signal.SIGKILL)
        raise InfrastructureError(f"The sandbox did not end within {_DEADLINE_S} s, and was killed.") from error


def _environment(home: str) -> dict[str, str]:
    return {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "HOME": home,
        "TMPDIR": home,
        "LANG": "C.UTF-8",
        # A thread and an arena for each core of a large machine would pass the limits on their own.
        "OMP_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",
    }
