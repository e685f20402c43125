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
from rl.sandbox.chores import chore_command
from rl.sandbox.process import Launch, LimitExceeded, Process, launched
from rl.sandbox.relay import relay

_COPY_S = 120
_NO_FILE = 3  # The exit status of the chore `head`.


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
        return await _run(self._launch, command, timeout_s, stdin, self._output_mb)

    async def write(self, files: Mapping[str, bytes], folder: str = ".") -> None:
        """Creates files, by their paths in `folder`. A path that ends in / is a folder."""
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
                runs = entry.isdir() or content.startswith((b"#!", b"\x7fELF"))
                entry.size, entry.mode = len(content), getattr(content, "mode", 0o755 if runs else 0o644)
                archive.addfile(entry, io.BytesIO(content))
        await self._require("Files could not be copied into the sandbox", ["write", folder], packed.getvalue())

    async def read(self, folder: str) -> dict[str, bytes]:
        """The readable files and folders below one. Links are left out, since they could lead anywhere."""
        packed, found = (await self._chore(["read", folder])).stdout, dict[str, bytes]()
        try:
            with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
                for entry in (entry for entry in archive if entry.isfile() or entry.isdir()):
                    content = _Stored(file.read() if (file := archive.extractfile(entry)) else b"")
                    content.mode = entry.mode & 0o777
                    found[entry.name.removeprefix("./") + "/" * entry.isdir()] = content
        except tarfile.TarError:  # The folder is gone, or a process that was left running spoilt the copy.
            return {}
        return {name: content for name, content in found.items() if name != "./"}

    async def read_file(self, path: str, max_bytes: int) -> bytes | None:
        """The start of a file, by its absolute path. None if there is no plain file, or a link leads to it."""
        result = await self._require(f"{path} could not be read", ["head", path, str(max_bytes)], allowed=_NO_FILE)
        return None if result.returncode else result.stdout

    async def clear(self, folder: str) -> None:
        """Makes an absolute path an empty folder, whatever was there. A link on the way is removed, not followed."""
        if not folder.startswith("/") or not folder.strip("/"):
            raise ValueError(f"clear() takes an absolute path below the root, not {folder!r}")
        await self._require(f"{folder} could not be emptied", ["clear", folder])

    async def digests(self, paths: Sequence[str]) -> dict[str, str]:
        """The SHA-256 of each of these that is a file, or a link to one."""
        result = await self._require("Files could not be compared", ["digests", *paths])
        lines = (line.partition("  ") for line in result.stdout.decode(errors="replace").splitlines())
        return {path: digest for digest, _, path in lines}

    async def stop_processes(self) -> None:
        """Kills all that commands left running, and closes the ports of `expose`. The files stay. It needs an image."""
        await self.close()
        await self._require("The sandbox's processes could not be stopped", ["stop"])

    async def expose(self, port: int) -> int:
        """Lets commands reach one port of the host's loopback. Gives the port that stands for it on theirs."""
        return await self._relays.enter_async_context(relay(self._launch, port))

    async def close(self) -> None:
        await to_the_end(asyncio.ensure_future(self._relays.aclose()))

    async def _chore(self, chore: list[str], stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        return await _run(*chore_command(self._launch, chore), _COPY_S, stdin, 2 * self._disk_mb)

    async def _require(
        self, failure: str, chore: list[str], stdin: bytes = b"", allowed: int = 0
    ) -> subprocess.CompletedProcess[bytes]:
        try:
            result = await self._chore(chore, stdin)
        except LimitExceeded as limit:
            raise InfrastructureError(f"{failure}: {limit}") from limit
        if result.returncode not in (0, allowed):
            cause = result.stderr.decode(errors="replace").strip()[-300:]
            hint = f". The sandbox's disk_mb is {self._disk_mb:g}" if "No space left on device" in cause else ""
            raise InfrastructureError(f"{failure}: {cause or f'exit status {result.returncode}'}{hint}")
        return result


async def _run(
    launch: Launch, command: Sequence[str], timeout_s: float, stdin: bytes, output_mb: float
) -> subprocess.CompletedProcess[bytes]:
    process = Process(launched(launch, command), timeout_s, output_mb)
    process.write(stdin)
    return subprocess.CompletedProcess(list(command), *await to_the_end(own_thread(process.finish), process.abort))
