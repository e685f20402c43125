"""Serving snapshots of the weights to whichever engines ask.

Engines pull, so a dead or slow one holds up nobody, and training goes on while they do.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from rl.weights import delta
from rl.weights.layout import SharedBuffer, Slot, extent, fill
from rl.weights.manifest import CHUNK_BYTES, Chunk, Part, digest
from rl.weights.server import ABSENT, BROADCAST, DELTA, FULL, Answer, ChunkServer
from rl.weights.snapshot import DeviceSnapshot
from rl.weights.transports.collective import Broadcaster

# The previous version is the base of deltas, and an engine may still be fetching it.
_KEPT = 2


@dataclass
class _Snapshot:
    buffer: SharedBuffer
    chunks: dict[bytes, memoryview]


class Publisher(ChunkServer):
    def __init__(self, host: str, secret: bytes) -> None:
        self._snapshots: list[_Snapshot] = []
        self._width, self._device = 1, "cpu"
        self._on_device: DeviceSnapshot | None = None
        self._broadcaster = Broadcaster(host)
        super().__init__(host, secret, self.find)

    def publish(
        self, slots: list[Slot], tensors: Iterable[tuple[str, Tensor]], on_device: DeviceSnapshot | None = None
    ) -> Part:
        """Snapshots the tensors that `slots` names, which must lie side by side. Others are passed over.

        With `on_device`, engines can also take them from there.
        """
        origin, end = extent(slots)
        buffer = self._snapshots.pop(0).buffer if len(self._snapshots) == _KEPT else None
        if buffer is None or buffer.size != end - origin:
            buffer = SharedBuffer(end - origin)
        self._device = fill(on_device.buffer if on_device else buffer.tensor, slots, tensors)
        self._width, self._on_device = slots[0].dtype.itemsize if slots else 1, on_device
        if on_device:
            buffer.tensor.copy_(on_device.buffer)

        starts = range(0, buffer.size, CHUNK_BYTES)
        pieces = [buffer.memory[start : start + CHUNK_BYTES] for start in starts]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            digests = list(pool.map(digest, pieces))
        self._snapshots.append(_Snapshot(buffer, dict(zip(digests, pieces, strict=True))))
        chunks = (Chunk(origin + at, len(data), name) for at, data, name in zip(starts, pieces, digests, strict=True))
        return Part(self.address, tuple(chunks), buffer.place, on_device.share() if on_device else None)

    def find(self, wanted: bytes, held: bytes = b"") -> Answer:
        """A delta if the engine names a version that is still here, and that is cheaper."""
        if wanted == BROADCAST:
            return (FULL, self._broadcaster.answer(held, self._on_device)) if self._on_device else (ABSENT, b"")
        new, old = self._chunk(wanted), self._chunk(held)
        if new is None:
            return ABSENT, b""
        if old is None or len(old) != len(new):
            return FULL, new
        coded = delta.encode(old, new, self._width, self._device)
        return (FULL, new) if coded is None else (DELTA, coded)

    def _chunk(self, name: bytes) -> memoryview | None:
        return next((snapshot.chunks[name] for snapshot in self._snapshots[::-1] if name in snapshot.chunks), None)
