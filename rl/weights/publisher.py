"""Serving snapshots of the weights to whichever engines ask.

Engines pull, so a dead or slow one holds up nobody, and training goes on while they do.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from rl.core.errors import describe
from rl.weights import delta
from rl.weights.direct import Sender
from rl.weights.layout import SharedBuffer, Slot, extent, fill
from rl.weights.manifest import CHUNK_BYTES, Chunk, Part, digest
from rl.weights.server import ABSENT, DELTA, FULL, TRANSPORT, Answer, ChunkServer

# The previous version is the base of deltas, and an engine may still be fetching it.
_KEPT = 2
_MAX_CAUSE_BYTES = 1000  # An engine drops a longer answer.


@dataclass
class _Snapshot:
    """One version of a rank's share, and its chunks by digest."""

    buffer: SharedBuffer
    chunks: dict[bytes, memoryview]


class Publisher(ChunkServer):
    """Keeps the last versions of a rank's share, and answers engines that ask for them."""

    def __init__(self, host: str, secret: bytes) -> None:
        self._snapshots: list[_Snapshot] = []
        self._width, self._device = 1, "cpu"
        self._host = host
        self._sender: Sender | None = None
        super().__init__(host, secret, self.find)

    def publish(self, slots: list[Slot], tensors: Iterable[tuple[str, Tensor]], sender: Sender | None = None) -> Part:
        """Snapshots the tensors that `slots` names, which must lie side by side. Others are passed over.

        With a `sender`, engines can also get them by its transport.
        """
        origin, end = extent(slots)
        buffer = self._snapshots.pop(0).buffer if len(self._snapshots) == _KEPT else None
        if buffer is None or buffer.size != end - origin:
            buffer = SharedBuffer(end - origin)
        self._device = fill(sender.snapshot.buffer if sender else buffer.tensor, slots, tensors)
        self._width = slots[0].dtype.itemsize if slots else 1
        self._sender = sender
        if sender:
            buffer.tensor.copy_(sender.snapshot.buffer)

        starts = range(0, buffer.size, CHUNK_BYTES)
        pieces = [buffer.memory[start : start + CHUNK_BYTES] for start in starts]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            digests = list(pool.map(digest, pieces))
        self._snapshots.append(_Snapshot(buffer, dict(zip(digests, pieces, strict=True))))
        chunks = (Chunk(origin + at, len(data), name) for at, data, name in zip(starts, pieces, digests, strict=True))
        return Part(self.address, tuple(chunks), buffer.place, sender.offer() if sender else None)

    def find(self, wanted: bytes, held: bytes = b"") -> Answer:
        """A delta if the engine names a version that is still here, and that is cheaper."""
        if wanted == TRANSPORT:
            return self._ask_transport(held)
        new, old = self._chunk(wanted), self._chunk(held)
        if new is None:
            return ABSENT, b""
        if old is None or len(old) != len(new):
            return FULL, new
        coded = delta.encode(old, new, self._width, self._device)
        return (FULL, new) if coded is None else (DELTA, coded)

    def _ask_transport(self, message: bytes) -> Answer:
        """A failure is answered with its cause, so that the engine falls back at once."""
        if self._sender is None:
            return ABSENT, b"it has no transport"
        try:
            return FULL, self._sender.transport.answer(message, self._host)
        except Exception as error:
            return ABSENT, describe(error).encode()[:_MAX_CAUSE_BYTES]

    def _chunk(self, name: bytes) -> memoryview | None:
        return next((snapshot.chunks[name] for snapshot in self._snapshots[::-1] if name in snapshot.chunks), None)
