"""An environment worker's side of the journal. Its node may not see the run's folder, so it asks the writer."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rl.orchestrator.runtime.actor import Actor, ActorLost, JournalFault

log = logging.getLogger(__name__)

_PATIENCE_S = 120.0  # For a writer that is being replaced.
_RETRY_S = 0.2


@dataclass(frozen=True)
class JournalFile:
    """Where one attempt at a group journals its calls."""

    path: Path
    size: int
    discarded: set[int]
    """The episodes whose earlier calls could not be used."""


class JournalSender:
    """Sends one group's lines. Those that come while a call to the writer is under way share the next call."""

    def __init__(self, file: JournalFile, writer: Callable[[], Actor | None]) -> None:
        self.fault: str | None = None
        """Why the file could not be written, if the disk refused."""
        self._path, self._written, self._writer = file.path, file.size, writer
        self._unwritten = bytearray()
        self._turn = asyncio.Lock()
        self._is_open = True

    async def record(self, line: bytes) -> None:
        """Returns once the line is in the file, or the group has had to go on without its journal."""
        if not self._is_open:
            return
        self._unwritten += line
        end = self._written + len(self._unwritten)
        async with self._turn:
            if self._is_open and self._written < end:
                lines = bytes(self._unwritten)
                self._is_open = await self._write(lines)
                # A caller that is cancelled before this leaves its lines to the next, at the same offset.
                self._written += len(lines)
                del self._unwritten[: len(lines)]

    async def _write(self, lines: bytes) -> bool:
        try:
            async with asyncio.timeout(_PATIENCE_S):
                return await self._write_with_any_writer(lines)
        except TimeoutError:
            log.warning("A group goes on without its journal: the writer gave no answer for %g s", _PATIENCE_S)
        except JournalFault as error:
            self.fault = str(error)
        return False

    async def _write_with_any_writer(self, lines: bytes) -> bool:
        while True:
            writer = self._writer()
            if writer:
                try:
                    return await writer.call("write_journal", self._path, self._written, lines, timeout_s=_PATIENCE_S)
                except ActorLost as error:
                    log.debug("The journal waits for another writer: %s", error)
            await asyncio.sleep(_RETRY_S)
