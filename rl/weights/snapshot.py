"""A rank's share of the weights on its own device, in large buckets with a checksum each."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl.weights.layout import Place, SharedBuffer, Slot, extent

BUCKET_BYTES = 256 << 20
_RANKS_AT_FULL_SIZE = 8  # An engine holds a bucket from every rank, so with more ranks they shrink.
_CHECKSUM_WORDS = 1 << 22


class Bucket(NamedTuple):
    """A run of whole tensors."""

    offset: int
    size: int
    checksum: int


class Share(NamedTuple):
    """What a rank offers on its device."""

    buckets: tuple[Bucket, ...]
    ticket: Any = None
    """What its transport needs to get them."""


def checksum(data: Tensor) -> Tensor:
    """The sum of its 64-bit words, each times an odd factor of its own. No change to one word leaves that alone."""
    total = torch.zeros((), dtype=torch.int64, device=data.device)
    for index, words in enumerate(data.view(torch.int64).split(_CHECKSUM_WORDS)):
        total += (words * _factors(data.device)[: len(words)]).sum() * (2 * index + 1)
    return total


@functools.cache
def _factors(device: torch.device) -> Tensor:
    """Scrambled positions. They use no random generator, whose numbers may differ between nodes."""
    mixed = torch.arange(1, _CHECKSUM_WORDS + 1, device=device) * 0x5851F42D4C957F2D
    return (mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D | 1


class DeviceSnapshot:
    """A rank's share, on its device. Each version overwrites the last, which a late engine sees by the checksums."""

    def __init__(self, slots: list[Slot], device: str, ranks: int = 1) -> None:
        self.origin, end = extent(slots)
        self.place: Place | None = None
        """On a CPU, where other processes of the node can map the buffer."""
        if device == "cpu":
            self._shared = SharedBuffer(end - self.origin)
            self.buffer, self.place = self._shared.tensor, self._shared.place
        else:
            self.buffer = torch.zeros(end - self.origin, dtype=torch.uint8, device=device)
        self._spans = [extent(run) for run in _runs(slots, BUCKET_BYTES / max(1, ranks / _RANKS_AT_FULL_SIZE))]

    def buckets(self) -> list[Tensor]:
        """Views of the buffer, as bytes, in the order of `Share.buckets`."""
        return [self.buffer[start - self.origin : end - self.origin] for start, end in self._spans]

    def share(self, ticket: Any = None) -> Share:
        """Of what the buffer holds now."""
        sums = [checksum(data) for data in self.buckets()]
        buckets = [
            Bucket(start, end - start, int(total)) for (start, end), total in zip(self._spans, sums, strict=True)
        ]
        return Share(tuple(buckets), ticket)


def _runs(slots: list[Slot], most_bytes: float) -> list[list[Slot]]:
    runs: list[list[Slot]] = []
    for slot in slots:
        if not runs or slot.offset + slot.size - runs[-1][0].offset > most_bytes:
            runs.append([])
        runs[-1].append(slot)
    return runs
