"""Where each tensor of a model lies in one flat buffer."""

import functools
import math
import mmap
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rl.core.errors import RunError

_ALIGNMENT = 64


class Slot(NamedTuple):
    """One tensor's place in the buffer."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        """Where the next tensor begins."""
        return self.offset + -(-self.size // _ALIGNMENT) * _ALIGNMENT

    def view(self, buffer: Tensor, origin: int = 0) -> Tensor:
        """The tensor, inside a byte buffer that begins at offset `origin`."""
        start = self.offset - origin
        return buffer[start : start + self.size].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Layout:
    """The slots of all tensors that travel, and the buffer's size in bytes."""

    slots: tuple[Slot, ...]
    size: int

    @classmethod
    def of(cls, shapes: Iterable[tuple[str, Iterable[int]]], dtype: torch.dtype) -> "Layout":
        slots, offset = [], 0
        for name, shape in shapes:
            slots.append(Slot(name, tuple(shape), dtype, offset))
            offset = slots[-1].end
        return cls(tuple(slots), offset)

    def plus(self, name: str, shape: Iterable[int], dtype: torch.dtype) -> "Layout":
        """With one more tensor at the end."""
        slot = Slot(name, tuple(shape), dtype, self.size)
        return Layout((*self.slots, slot), slot.end)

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


def extent(slots: Sequence[Slot]) -> tuple[int, int]:
    """The first offset of slots that lie side by side, and their end."""
    return (slots[0].offset, slots[-1].end) if slots else (0, 0)


def fill(buffer: Tensor, slots: Sequence[Slot], tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Copies in the tensors that `slots` names, and passes over the rest. Returns the device that they came from."""
    by_name, origin, device = {slot.name: slot for slot in slots}, extent(slots)[0], "cpu"
    for name, tensor in tensors:
        if name in by_name:
            by_name[name].view(buffer, origin).copy_(tensor.detach())
            device = tensor.device.type
    return device


class Place(NamedTuple):
    """Where other processes of a node find a `SharedBuffer`."""

    path: str
    name: str

    def open(self) -> int | None:
        """A descriptor to read from, or None if the buffer is out of this process's reach."""
        try:
            # On another node, or in another container, the path is absent or somebody else's.
            return os.open(self.path, os.O_RDONLY) if self.name in os.readlink(self.path) else None
        except (FileNotFoundError, PermissionError, ProcessLookupError):
            return None


class SharedBuffer:
    """Bytes that other processes can map. The kernel frees them however this one ends."""

    def __init__(self, size: int) -> None:
        name = f"weights-{uuid.uuid4().hex}"
        self._file = os.fdopen(os.memfd_create(name), "r+b")
        self._file.truncate(max(1, size))  # An empty file cannot be mapped, and a rank's share may be empty.
        self.size = size
        self.place = Place(f"/proc/{os.getpid()}/fd/{self._file.fileno()}", name)
        # Populated in one call, which is several times as fast as a fault for each page.
        mapping = mmap.mmap(self._file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.memory = memoryview(mapping)[:size]
        self.tensor = torch.frombuffer(mapping, dtype=torch.uint8)[:size]

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def attach(place: Place) -> Tensor:
        return torch.from_file(place.path, shared=True, size=os.path.getsize(place.path), dtype=torch.uint8)


class Source(Protocol):
    """New weights, as each of an engine's workers gets them. It can be sent to another process."""

    def tensors(self, worker: int = 0) -> Iterator[tuple[str, Tensor]]: ...


@dataclass(frozen=True)
class Staged:
    """A source of weights that are whole and verified, in the host's memory."""

    layout: Layout
    place: Place

    def tensors(self, worker: int = 0) -> Iterator[tuple[str, Tensor]]:
        return self.layout.tensors(SharedBuffer.attach(self.place))
