"""Serving snapshots of the weights to whichever engines ask.

Engines pull, so a dead or slow one holds up nobody, and training goes on while they do.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from rl.weights import delta
from rl.weights.layout import Slot
from rl.weights.release import CHUNK_BYTES, Chunk, Part, digest
from rl.weights.server import ABSENT, DELTA, FULL, Answer, ChunkServer

# The previous version is the base of deltas, and an engine may still be fetching it.
_KEPT = 2


@dataclass
class _Snapshot:
    buffer: Tensor
    chunks: dict[bytes, memoryview]


class Publisher(ChunkServer):
    def __init__(self, host: str, secret: bytes) -> None:
        self._snapshots: list[_Snapshot] = []
        self._width = 1
        super().__init__(host, secret, self.find)

    def publish(self, slots: list[Slot], tensors: Iterable[tuple[str, Tensor]]) -> Part:
        """Snapshots the tensors that `slots` names, which must lie side by side. Others are passed over."""
        origin, end = (slots[0].offset, slots[-1].offset + slots[-1].size) if slots else (0, 0)
        reusable = self._snapshots.pop(0).buffer if len(self._snapshots) == _KEPT else None
        if reusable is None or len(reusable) != end - origin:
            reusable = torch.zeros(end - origin, dtype=torch.uint8)
        snapshot = _Snapshot(reusable, {})
        by_name = {slot.name: slot for slot in slots}
        for name, tensor in tensors:
            if name in by_name:
                by_name[name].view(snapshot.buffer, origin).copy_(tensor.detach())
                self._width = by_name[name].dtype.itemsize
        memory, chunks = snapshot.buffer.numpy().data, []
        for start in range(0, len(memory), CHUNK_BYTES):
            data = memory[start : start + CHUNK_BYTES]
            chunks.append(Chunk(origin + start, len(data), digest(data)))
            snapshot.chunks[chunks[-1].digest] = data
        self._snapshots.append(snapshot)
        return Part(self.address, tuple(chunks))

    def find(self, wanted: bytes, held: bytes = b"") -> Answer:
        """A delta if the engine holds a version that is still here, and that is cheaper."""
        new, old = (
            next((s.chunks[name] for s in self._snapshots[::-1] if name in s.chunks), None) for name in (wanted, held)
        )
        if new is None:
            return ABSENT, b""
        coded = delta.encode(old, new, self._width) if old is not None and len(old) == len(new) else None
        return (FULL, new) if coded is None else (DELTA, coded)
