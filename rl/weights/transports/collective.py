"""A process group of one learner rank and one engine's workers: on NCCL between GPUs, and otherwise on gloo.

Each engine has groups of its own, so one that dies breaks nobody else's.
"""

import dataclasses
import datetime
import json
import logging
import os
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed import distributed_c10d as backends

from rl.weights.rendezvous import Rendezvous
from rl.weights.snapshot import DeviceSnapshot

log = logging.getLogger(__name__)

TIMEOUT_S = 60.0
_ENVIRONMENT = threading.Lock()


@dataclass(frozen=True)
class Membership:
    """Member 0 is the rank, which sends."""

    at: Rendezvous
    member: int
    size: int
    device: str
    timeout_s: float


class Collective:
    """Apart from torch's default group, which DeepSpeed and vLLM each have for their own."""

    def __init__(self, of: Membership, host: str) -> None:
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
            gloo._timeout, gloo._devices = self._timeout, [backends.ProcessGroupGloo.create_device(hostname=host)]
            self._group = backends.ProcessGroupGloo(store, of.member, of.size, gloo)

    def start(self, data: torch.Tensor) -> Any:
        """Begins a broadcast, for `finish`."""
        options = backends.BroadcastOptions()
        options.rootRank = 0
        return self._group.broadcast([data], options)

    def finish(self, work: Any) -> None:
        work.wait(self._timeout)


class Asker(NamedTuple):
    name: str
    process: str
    """An engine that starts again keeps its name, and needs a new group."""
    workers: int
    timeout_s: float = TIMEOUT_S

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    def membership(self, answer: bytes, device: str) -> Membership:
        """Of its first worker, from the rank's answer."""
        return Membership(Rendezvous(**json.loads(answer)), 1, 1 + self.workers, device, self.timeout_s)


class _Line:
    """The group of this rank and one engine."""

    def __init__(self, asker: Asker, host: str, device: str) -> None:
        self.asker, self._host = asker, host
        self.membership = Membership(Rendezvous.open(host), 0, 1 + asker.workers, device, asker.timeout_s)
        self._group: Collective | None = None
        self._in_use = threading.Lock()
        # torch hands out streams in turn from one pool for each priority, and training's must not be among these.
        self._stream = torch.cuda.Stream(priority=-1) if device == "cuda" else None

    def send(self, buckets: list[torch.Tensor]) -> None:
        """For a thread of its own. The engine reports a failure, so here it is only logged."""
        try:
            with self._in_use, torch.cuda.stream(self._stream):
                self._group = self._group or Collective(self.membership, self._host)
                for bucket in buckets:
                    self._group.finish(self._group.start(bucket))
        except RuntimeError:
            log.exception("The broadcast of weights to %s failed", self.asker.name)


class Broadcaster:
    def __init__(self, host: str) -> None:
        self._host = host
        self._lines: dict[str, _Line] = {}

    def answer(self, request: bytes, snapshot: DeviceSnapshot) -> bytes:
        """Starts sending, and says where the group meets."""
        asker = Asker(*json.loads(request))
        if asker.name not in self._lines or self._lines[asker.name].asker != asker:
            self._lines[asker.name] = _Line(asker, self._host, snapshot.buffer.device.type)
        line = self._lines[asker.name]
        threading.Thread(target=line.send, args=(snapshot.buckets(),), name="broadcast", daemon=True).start()
        return json.dumps(dataclasses.asdict(line.membership.at) | {"listener": None}).encode()
