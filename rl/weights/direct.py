"""Weights from a rank's device straight to an engine's, in large buckets: by broadcast, or by CUDA IPC on a shared GPU.

An engine loads each bucket as it arrives, so it needs room for a few buckets and not for a second model. If anything
fails, it holds a mix of versions, and samples nothing until the weights have come over ZeroMQ.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from rl.core.errors import TransferFault, describe
from rl.weights.collective import Collective, Membership
from rl.weights.layout import Layout, SharedBuffer, Slot, extent

BUCKET_BYTES = 256 << 20
_RANKS_AT_FULL_SIZE = 8  # An engine holds a bucket from every rank, so with more ranks they shrink.
_CHECKSUM_WORDS = 1 << 22

Handle = tuple[Callable[..., Tensor], tuple[Any, ...]]
"""A function and its arguments, which map a rank's buffer into another process on that device."""


class Bucket(NamedTuple):
    """A run of whole tensors."""

    offset: int
    size: int
    checksum: int


class Share(NamedTuple):
    """What a rank offers on its device."""

    buckets: tuple[Bucket, ...]
    handle: Handle | None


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

    def __init__(self, slots: list[Slot], device: str, mappable: bool, ranks: int = 1) -> None:
        self.origin, end = extent(slots)
        self._handle: Handle | None
        if device == "cpu":
            self._shared = SharedBuffer(end - self.origin)
            self.buffer = self._shared.tensor
            self._handle = (SharedBuffer.attach, (self._shared.place,)) if mappable else None
        else:
            self.buffer = torch.zeros(end - self.origin, dtype=torch.uint8, device=device)
            self._handle = reduce_tensor(self.buffer) if mappable else None
        self._spans = [extent(run) for run in _runs(slots, BUCKET_BYTES / max(1, ranks / _RANKS_AT_FULL_SIZE))]

    def buckets(self) -> list[Tensor]:
        return [self.buffer[start - self.origin : end - self.origin] for start, end in self._spans]

    def share(self) -> Share:
        """Of what the buffer holds now."""
        sums = [checksum(data) for data in self.buckets()]
        buckets = [
            Bucket(start, end - start, int(total)) for (start, end), total in zip(self._spans, sums, strict=True)
        ]
        return Share(tuple(buckets), self._handle)


def _runs(slots: list[Slot], most_bytes: float) -> list[list[Slot]]:
    runs: list[list[Slot]] = []
    for slot in slots:
        if not runs or slot.offset + slot.size - runs[-1][0].offset > most_bytes:
            runs.append([])
        runs[-1].append(slot)
    return runs


@dataclass(frozen=True)
class Direct:
    """A source of weights for an engine's workers. With `groups` each share is being broadcast, and without, mapped."""

    layout: Layout
    shares: tuple[Share, ...]
    groups: tuple[Membership, ...] = ()
    host: str = "127.0.0.1"

    def tensors(self, worker: int = 0) -> Iterator[tuple[str, Tensor]]:
        """Raises `TransferFault`, at the latest after the last tensor."""
        verdicts = []
        try:
            for bucket, data in self._received(worker) if self.groups else self._mapped():
                # Judged at the end, so that every worker takes part in every broadcast.
                verdicts.append(checksum(data) == bucket.checksum)
                for slot in self.layout.slots:
                    if bucket.offset <= slot.offset < bucket.offset + bucket.size:
                        yield slot.name, slot.view(data, bucket.offset)
        except (RuntimeError, OSError) as error:
            raise TransferFault(describe(error), lasting=True) from error
        if wrong := sum(not verdict for verdict in verdicts):
            raise TransferFault(f"{wrong} of {len(verdicts)} buckets failed their checksum", lasting=False)

    def _mapped(self) -> Iterator[tuple[Bucket, Tensor]]:
        for share in self.shares:
            assert share.handle
            rebuild, arguments = share.handle
            buffer = rebuild(*arguments)
            for bucket, data in zip(share.buckets, buffer.split([b.size for b in share.buckets]), strict=True):
                yield bucket, data.clone()  # So that what is checked is what is loaded.
            if buffer.is_cuda:  # The mapping must outlive the copies.
                torch.cuda.current_stream().synchronize()

    def _received(self, worker: int) -> Iterator[tuple[Bucket, Tensor]]:
        """A bucket from every rank at once."""
        groups = _joined(tuple(dataclasses.replace(group, member=1 + worker) for group in self.groups), self.host)
        for buckets in itertools.zip_longest(*(share.buckets for share in self.shares)):
            arriving = []
            for group, bucket in zip(groups, buckets, strict=True):
                if bucket:  # New memory each time, since vLLM keeps a tensor until its layer is complete.
                    data = torch.empty(bucket.size, dtype=torch.uint8, device=self.groups[0].device)
                    arriving.append((group, group.start(data), bucket, data))
            for group, work, bucket, data in arriving:
                group.finish(work)
                yield bucket, data


@functools.lru_cache(maxsize=1)
def _joined(memberships: Iterable[Membership], host: str) -> list[Collective]:
    """Kept until the learner is replaced."""
    return [Collective(membership, host) for membership in memberships]
