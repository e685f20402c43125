"""Weights from a rank's device straight to an engine's, in large buckets: by broadcast, or by CUDA IPC on a shared GPU.

An engine loads each bucket as it arrives, so it needs room for a few buckets and not for a second model. If anything
fails, it holds a mix of versions, and samples nothing until the weights have come over ZeroMQ.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rl.core.errors import TransferFault, describe
from rl.weights.layout import Layout
from rl.weights.snapshot import Bucket, Share, checksum
from rl.weights.transports.collective import Collective, Membership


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
