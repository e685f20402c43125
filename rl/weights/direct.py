"""The two ends of any transport: what makes it safe, so that its author does not have to.

An engine loads each bucket as it arrives, so it needs room for a few buckets and not for a second model. If anything
fails, it holds a mix of versions, and samples nothing until the weights have come over ZeroMQ.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rl.core.errors import NoWeights, Superseded, TransferFault, describe
from rl.weights.layout import Layout
from rl.weights.snapshot import Bucket, DeviceSnapshot, Share, checksum
from rl.weights.transports.base import Recipient, Transport

if TYPE_CHECKING:  # It needs pydantic, and the check of a GPU runs without that.
    from rl.core.plugins import Plugin

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Offer:
    """What a manifest says of one rank's transport."""

    transport: "Plugin"
    """Not the class, which another process could not unpickle if it is from a user's file."""
    share: Share | None
    fault: str = ""
    """Why there is no share."""


class Sender:
    """A rank's end of a transport."""

    def __init__(self, plugin: "Plugin", snapshot: DeviceSnapshot) -> None:
        self.snapshot = snapshot
        self.transport: Transport = plugin.build()
        self._plugin = plugin

    def offer(self) -> Offer:
        """Of what the snapshot holds now. A failure does not stop training, since ZeroMQ has the same weights."""
        share = self.snapshot.share()
        try:
            ticket = self.transport.offer(self.snapshot)
        except Exception as error:
            log.exception("The transport %s could not offer the weights", self._plugin.use)
            return Offer(self._plugin, None, describe(error))
        return Offer(self._plugin, share._replace(ticket=ticket))


@dataclass(frozen=True)
class Direct:
    """An engine's end of a transport: a source of weights for its workers, checked as they arrive."""

    layout: Layout
    shares: tuple[Share, ...]
    make_transport: Callable[[], Transport]

    @classmethod
    def request(
        cls, layout: Layout, offers: Sequence[Offer | None], engine: Recipient, ask: Callable[[bytes], list[bytes]]
    ) -> "Direct":
        """From every rank's offer. Raises `TransferFault`."""
        shares = []
        for rank, offer in enumerate(offers):
            if offer is None or offer.share is None:
                reason = offer.fault if offer else "it has no transport"
                raise TransferFault(f"rank {rank} offered nothing: {reason}", lasting=True)
            shares.append(offer.share)
            make_transport = offer.transport.build
        with _as_transfer_fault():
            requested = make_transport().request(shares, engine, ask)
            # Only the tickets are taken, so that the checksums stay those of the ranks.
            tickets = (share.ticket for share in requested)
            shares = [share._replace(ticket=ticket) for share, ticket in zip(shares, tickets, strict=True)]
        return cls(layout, tuple(shares), make_transport)

    def tensors(self, worker: int = 0) -> Iterator[tuple[str, Tensor]]:
        """Raises `TransferFault`, at the latest after the last tensor."""
        awaited = {bucket for share in self.shares for bucket in share.buckets}
        total, verdicts = len(awaited), []
        with _as_transfer_fault():
            transport = self.make_transport()
            for bucket, data in transport.receive(self.shares, worker):
                if bucket not in awaited:
                    raise ValueError("the transport gave a bucket twice, or one that no rank offered")
                awaited.remove(bucket)
                _require_bytes(bucket, data)
                if not transport.yields_new_tensors:
                    # So that what is checked is what is loaded: vLLM keeps a tensor until its layer is complete.
                    data = data.clone()
                # Judged at the end, so that every worker takes part in every broadcast.
                verdicts.append(checksum(data) == bucket.checksum)
                for slot in self.layout.slots:
                    if bucket.offset <= slot.offset < bucket.offset + bucket.size:
                        yield slot.name, slot.view(data, bucket.offset)
        if awaited:
            raise TransferFault(f"{len(awaited)} of {total} buckets never arrived", lasting=True)
        if wrong := sum(not verdict for verdict in verdicts):
            raise TransferFault(f"{wrong} of {total} buckets failed their checksum", lasting=False)


def _require_bytes(bucket: Bucket, data: Tensor) -> None:
    if data.dtype != torch.uint8 or data.shape != (bucket.size,):
        raise ValueError(f"a bucket of {bucket.size} bytes arrived as {data.dtype} of shape {list(data.shape)}")


@contextmanager
def _as_transfer_fault() -> Iterator[None]:
    """Whatever a transport raises leads to the fallback, and not to the engine's end."""
    try:
        yield
    except (TransferFault, Superseded, NoWeights):  # The last two say that the learner is gone, so ZeroMQ is no help.
        raise
    except Exception as error:
        raise TransferFault(describe(error), lasting=True) from error
