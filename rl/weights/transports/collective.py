"""Ranks broadcast to an engine's workers: on NCCL between GPUs, and otherwise on gloo.

An engine asks only when it is about to load. So a rank never waits for one that is dead or busy, and engines may come
and go. Each engine has process groups of its own, so one that dies breaks nobody else's.
"""

import dataclasses
import datetime
import functools
import itertools
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import distributed_c10d as backends

from rl.weights.rendezvous import Rendezvous
from rl.weights.snapshot import Bucket, DeviceSnapshot, Share
from rl.weights.transports.base import Recipient, Transport

log = logging.getLogger(__name__)

_ENVIRONMENT = threading.Lock()


class CollectiveTransport(Transport):
    """The ticket is the engine's membership of a group with that rank, and is made when the engine asks."""

    yields_new_tensors = True

    def __init__(self, timeout_s: float = 60.0) -> None:
        self._timeout_s = timeout_s
        self._lines: dict[str, _Line] = {}

    def offer(self, snapshot: DeviceSnapshot) -> None:
        self._snapshot = snapshot

    def request(
        self, shares: Sequence[Share], engine: Recipient, ask: Callable[[bytes], list[bytes]]
    ) -> Sequence[Share]:
        requested = []
        for share, answer in zip(shares, ask(json.dumps(engine).encode()), strict=True):
            at = Rendezvous(**json.loads(answer))
            first_worker = Membership(at, 1, 1 + engine.workers, engine.device, self._timeout_s, engine.host)
            requested.append(share._replace(ticket=first_worker))
        return requested

    def answer(self, message: bytes, host: str) -> bytes:
        """Starts sending, and says where the group meets."""
        engine = Recipient(*json.loads(message))
        line = self._lines.get(engine.name)
        if line is None or line.engine != engine:  # An engine that has started again needs a new group.
            line = self._lines[engine.name] = _Line(engine, host, self._snapshot.buffer.device.type, self._timeout_s)
        threading.Thread(target=line.send, args=(self._snapshot.buckets(),), name="broadcast", daemon=True).start()
        return json.dumps(dataclasses.asdict(line.membership.at) | {"listener": None}).encode()

    def receive(self, shares: Sequence[Share], worker: int) -> Iterator[tuple[Bucket, Tensor]]:
        """A bucket from every rank at once."""
        memberships = tuple(dataclasses.replace(share.ticket, member=1 + worker) for share in shares)
        groups = _joined(memberships)
        for buckets in itertools.zip_longest(*(share.buckets for share in shares)):
            arriving = []
            for group, bucket in zip(groups, buckets, strict=True):
                if bucket:
                    data = torch.empty(bucket.size, dtype=torch.uint8, device=memberships[0].device)
                    arriving.append((group, group.start(data), bucket, data))
            for group, work, bucket, data in arriving:
                group.finish(work)
                yield bucket, data


@dataclass(frozen=True)
class Membership:
    """A place in a group. Member 0 is the rank, which sends."""

    at: Rendezvous
    member: int
    size: int
    device: str
    timeout_s: float
    host: str
    """This member's own address."""


class Collective:
    """A process group apart from torch's default one, which DeepSpeed and vLLM each have for their own."""

    def __init__(self, of: Membership) -> None:
        self._timeout = datetime.timedelta(seconds=of.timeout_s)
        store = of.at.store(of.member, of.size, self._timeout)
        self._group: Any
        if of.device == "cuda":
            nccl = backends.ProcessGroupNCCL.Options()
            nccl._timeout = self._timeout
            nccl.is_high_priority_stream = True  # Or it might get the stream of ZeRO's collectives, and block them.
            with _ENVIRONMENT:
                os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"  # Otherwise a timeout would end the process.
                try:
                    self._group = backends.ProcessGroupNCCL(store, of.member, of.size, nccl)
                finally:
                    del os.environ["TORCH_NCCL_BLOCKING_WAIT"]
        else:
            gloo = backends.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            gloo._timeout, gloo._devices = self._timeout, [backends.ProcessGroupGloo.create_device(hostname=of.host)]
            self._group = backends.ProcessGroupGloo(store, of.member, of.size, gloo)

    def start(self, data: Tensor) -> Any:
        """Begins a broadcast, for `finish`."""
        options = backends.BroadcastOptions()
        options.rootRank = 0
        return self._group.broadcast([data], options)

    def finish(self, work: Any) -> None:
        work.wait(self._timeout)


class _Line:
    """The group of this rank and one engine."""

    def __init__(self, engine: Recipient, host: str, device: str, timeout_s: float) -> None:
        self.engine = engine
        self.membership = Membership(Rendezvous.open(host), 0, 1 + engine.workers, device, timeout_s, host)
        self._group: Collective | None = None
        self._in_use = threading.Lock()
        # torch hands out streams in turn from one pool for each priority, and training's must not be among these.
        self._stream = torch.cuda.Stream(priority=-1) if device == "cuda" else None

    def send(self, buckets: list[Tensor]) -> None:
        """For a thread of its own. The engine reports a failure, so here it is only logged."""
        try:
            with self._in_use, torch.cuda.stream(self._stream):
                self._group = self._group or Collective(self.membership)
                for bucket in buckets:
                    self._group.finish(self._group.start(bucket))
        except RuntimeError:
            log.exception("The broadcast of weights to %s failed", self.engine.name)


@functools.lru_cache(maxsize=1)
def _joined(memberships: tuple[Membership, ...]) -> list[Collective]:
    """Kept until the learner is replaced."""
    return [Collective(membership) for membership in memberships]
