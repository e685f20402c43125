"""Where each tensor of a model lies in one flat buffer."""

import math
import mmap
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rl.core.errors import RunError

_ALIGNMENT = 64


class Slot(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Tensor, origin: int = 0) -> Tensor:
        """The tensor, inside a byte buffer that begins at offset `origin`."""
        start = self.offset - origin
        return buffer[start : start + self.size].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Layout:
    slots: tuple[Slot, ...]
    size: int

    @classmethod
    def of(cls, shapes: Iterable[tuple[str, Iterable[int]]], dtype: torch.dtype) -> "Layout":
        slots, offset = [], 0
        for name, shape in shapes:
            slots.append(Slot(name, tuple(shape), dtype, offset))
            offset += -(-slots[-1].size // _ALIGNMENT) * _ALIGNMENT
        return cls(tuple(slots), offset)

    def tensors(self, buffer: Tensor) -> Iterator[tuple[str, Tensor]]:
        return ((slot.name, slot.view(buffer)) for slot in self.slots)

    def share(self, rank: int, ranks: int) -> list[Slot]:
        """A run of whole tensors for each rank, about equal in bytes."""
        return [slot for slot in self.slots if slot.offset * ranks // self.size == rank]

    def require(self, expected: "Layout") -> None:
        """Raises unless these are exactly the expected tensors."""
        have, want = ({slot.name: slot.shape for slot in layout.slots} for layout in (self, expected))
        faults = {
            "missing": sorted(want.keys() - have.keys()),
            "unknown": sorted(have.keys() - want.keys()),
            "misshapen": sorted(name for name in have.keys() & want.keys() if have[name] != want[name]),
        }
        if found := [f"{len(names)} {kind} ({', '.join(names[:3])})" for kind, names in faults.items() if names]:
            raise RunError(f"The update's tensors do not fit the engine's model: {'; '.join(found)}.")


class SharedBuffer:
    """Bytes that this process's children can map by `path`. The kernel frees them however it ends."""

    def __init__(self, size: int) -> None:
        self._file = os.fdopen(os.memfd_create("weights"), "r+b")
        self._file.truncate(size)
        self.size = size
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.memory = mmap.mmap(self._file.fileno(), size)
        self.tensor = torch.frombuffer(self.memory, dtype=torch.uint8)

    @staticmethod
    def attach(path: str) -> Tensor:
        return torch.from_file(path, shared=True, size=os.path.getsize(path), dtype=torch.uint8)
