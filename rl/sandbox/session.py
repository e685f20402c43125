"""A workspace that an episode holds, with calls that never block the event loop."""

import asyncio
import io
import resource
import subprocess
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack

from rl.core.concurrency import own_thread, to_the_end
from rl.core.errors import InfrastructureError
from rl.sandbox.process import Launch, LimitExceeded, Process, launched
from rl.sandbox.relay import relay

_COPY_S = 120


def allow_many_files() -> None:
    """Each session holds several descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Stored(bytes):
    """What `read` gives remembers its mode, for `write`."""

    mode = 0o644


class Session:
    """Its commands share a working folder. Cancelling a call kills its command."""

    def __init__(self, launch: Launch, output_mb: float, disk_mb: float) -> None:
        self._launch, self._output_mb, self._disk_mb = launch, output_mb, disk_mb
        self._relays = AsyncExitStack()

    async def run(
        self, command: Sequence[str], *, timeout_s: float, stdin: bytes = b""
    ) -> subprocess.CompletedProcess[bytes]:
        """Raises `LimitExceeded` if it takes too long or prints too much."""
        return await self._run(command, timeout_s, stdin, self._output_mb)

    async def _run(
        self, command: Sequence[str], timeout_s: float, stdin: bytes, output_mb: float
    ) -> subprocess.CompletedProcess[bytes]:
        process = Process(launched(self._launch, command), timeout_s, output_mb)
        process.write(stdin)
        return subprocess.CompletedProcess(list(command), *await to_the_end(own_thread(process.finish), process.abort))

    async def write(self, files: Mapping[str, bytes]) -> None:
        """Creates files, by their paths in the working folder. A path that ends in / is a folder."""
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
                runs = entry.isdir() or content.startswith((b"#!", b"\x7fELF"))
                entry.size, entry.mode = len(content), getattr(content, "mode", 0o755 if runs else 0o644)
                archive.addfile(entry, io.BytesIO(content))
        try:
            result = await self.run(
                ["tar", "-x", "-m", "-p", "--no-same-owner"], stdin=packed.getvalue(), timeout_s=_COPY_S
            )
        except LimitExceeded as limit:
            raise InfrastructureError(f"Files could not be copied into the sandbox: {limit}") from limit
        if result.returncode:
            cause = result.stderr.decode(errors="replace").strip()[-300:]
            raise InfrastructureError(f"Files could not be copied into the sandbox: {cause}")

    async def read(self, folder: str) -> dict[str, bytes]:
        """The readable files and folders below one. Links are left out, since they could lead anywhere."""
        command = ["tar", "-c", "--hard-dereference", "-C", folder, "."]
        packed, found = (await self._run(command, _COPY_S, b"", 2 * self._disk_mb)).stdout, dict[str, bytes]()
        try:
            with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
                for entry in (entry for entry in archive if entry.isfile() or entry.isdir()):
                    content = _Stored(file.read() if (file := archive.extractfile(entry)) else b"")
                    content.mode = entry.mode & 0o777
                    found[entry.name.removeprefix("./") + "/" * entry.isdir()] = content
        except tarfile.TarError:  # The folder is gone, or a process that was left running spoilt the copy.
            return {}
        return {name: content for name, content in found.items() if name != "./"}

    async def expose(self, port: int) -> int:
        """Lets commands reach one port of the host's loopback. Gives the port that stands for it on theirs."""
        return await self._relays.enter_async_context(relay(self._launch, port))

    async def close(self) -> None:
        await to_the_end(asyncio.ensure_future(self._relays.aclose()))
