"""The caller's side of a supervisor: starting one, and running commands through it."""

from __future__ import annotations

import marshal
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rl.core.errors import InfrastructureError
from rl.sandbox.process import Handle, Launch

if TYPE_CHECKING:
    from rl.sandbox.images import Image
    from rl.sandbox.protocol import Sandbox

SUPERVISOR = ("-I", "-S", "-c", Path(__file__).with_name("supervisor.py").read_text())
_DEADLINE_S = 60


class _Command:
    """Stands in for a `Popen`, for a process that is the supervisor's child and not ours."""

    def __init__(self, supervisor: socket.socket, request: dict[str, Any]) -> None:
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        for pipe in (stdin, stdout, stderr):
            os.fchmod(pipe, 0o666)  # A command may be another user, and scripts open its pipes again as /dev/stderr.
        self.stdin: IO[bytes] | None = os.fdopen(to_stdin, "wb", 0)
        self.stdout: IO[bytes] | None = os.fdopen(from_stdout, "rb", 0)
        self.stderr: IO[bytes] | None = os.fdopen(from_stderr, "rb", 0)
        self._status, theirs = socket.socketpair()
        self._returncode: int | None = None
        descriptors = [stdin, stdout, stderr, theirs.detach()]
        try:
            socket.send_fds(supervisor, [marshal.dumps(request)], descriptors)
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


@dataclass(frozen=True)
class Settings:
    """What a supervisor enforces."""

    limits: dict[int, int]
    """The resource limits of each command."""
    isolated: bool = True
    memory: int | None = None
    """Bytes that the commands may hold together, if the supervisor is to watch that."""
    in_memory: tuple[str, ...] = ()
    """File systems whose files count as memory."""


@dataclass(frozen=True)
class ImageLaunch:
    """Starts commands in an image, and our own Python code, which needs nothing from the image."""

    supervisor: socket.socket
    image: Image

    def __call__(self, command: list[str]) -> Handle:
        return _Command(self.supervisor, {"command": command, "env": self.image.env, "folder": self.image.workdir})

    def python(self, source: str, *, alone: bool = False, folder: str | None = None) -> Launch:
        """Its commands are the arguments of `source`. With `alone`, every other process has ended before it starts."""
        request = {"source": source, "alone": alone, "folder": folder or self.image.workdir}
        return lambda arguments: _Command(self.supervisor, request | {"command": arguments})


def image_limits(sandbox: Sandbox) -> dict[int, int]:
    """Address space is left alone, since Java, Go and Node reserve far more of it than they use."""
    return {resource.RLIMIT_FSIZE: sandbox.disk_mb * 2**20, resource.RLIMIT_NOFILE: 4096, resource.RLIMIT_CORE: 0}


@contextmanager
def supervise(
    sandbox: Sandbox, home: str, *, wrapper: Sequence[str] = (), descriptors: Sequence[int] = ()
) -> Iterator[Launch]:
    """A workspace on this machine's own programs. It is isolated if there is a `wrapper`."""
    memory = sandbox.memory_mb * 2**20
    limits = image_limits(sandbox) | {resource.RLIMIT_AS: memory, resource.RLIMIT_NOFILE: 256}
    settings = Settings(limits, isolated=False)
    if wrapper:
        limits[resource.RLIMIT_NPROC] = sandbox.processes + 1
        settings = Settings(limits, memory=memory, in_memory=("/tmp", "/dev/shm"))
    with start_supervisor([*wrapper, sys.executable], settings, home, descriptors) as supervisor:
        yield lambda command: _Command(supervisor, {"command": command})


@contextmanager
def start_supervisor(
    python: Sequence[str], settings: Settings, home: str, descriptors: Sequence[int] = ()
) -> Iterator[socket.socket]:
    """The supervisor ends when our socket closes, which also happens if this process is killed."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        process = subprocess.Popen(
            [*python, *SUPERVISOR],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=descriptors,
            cwd=home,
            env=_environment(home),
            start_new_session=True,
        )
        theirs.close()
        with attend(process, ours, settings):
            yield ours


@contextmanager
def attend(process: subprocess.Popen[bytes], supervisor: socket.socket, settings: Settings) -> Iterator[None]:
    """Waits until the supervisor that `process` runs is ready, and on exit until it has ended."""
    supervisor.settimeout(_DEADLINE_S)
    ready = b""
    try:
        with suppress(TimeoutError, ConnectionError):  # Reported below, with whatever it printed.
            supervisor.send(marshal.dumps(vars(settings)))
            ready = supervisor.recv(16)
        if ready:
            yield
    finally:
        supervisor.shutdown(socket.SHUT_RDWR)
        errors = wait_for_end(process)
    if not ready:
        raise InfrastructureError(f"The sandbox did not start: {errors or 'it gave no reason'}")


def wait_for_end(process: subprocess.Popen[bytes]) -> str:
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
