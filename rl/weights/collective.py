"""Broadcasting a rank's chunks to every engine at once: on NCCL between GPUs, and otherwise on gloo.

The members are fixed, so one that fails breaks the group. What did not arrive is then fetched over ZeroMQ.
"""

import datetime
import logging
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rl.weights.publisher import Publisher
from rl.weights.receiver import Receiver
from rl.weights.release import CHUNK_BYTES, Part
from rl.weights.rendezvous import Rendezvous
from rl.weights.server import FULL

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Membership:
    """A place in the group of one learner rank, which is member 0, and all the engines."""

    at: Rendezvous
    member: int
    size: int
    device: str
    timeout_s: float


class Collective:
    def __init__(self, membership: Membership, host: str) -> None:
        self._of, self._host = membership, host
        self._timeout = datetime.timedelta(seconds=membership.timeout_s)
        self._group: Any = None

    def _join(self) -> Any:
        """Apart from torch's default group, which DeepSpeed and vLLM each have for their own."""
        of, backends = self._of, dist.distributed_c10d
        store = of.at.store(of.member, of.size, self._timeout)
        if of.device == "cuda":
            nccl = backends.ProcessGroupNCCL.Options()
            nccl._timeout = self._timeout
            os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"  # Otherwise a timeout would end the process.
            try:
                return backends.ProcessGroupNCCL(store, of.member, of.size, nccl)
            finally:
                del os.environ["TORCH_NCCL_BLOCKING_WAIT"]
        gloo = backends.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        gloo._timeout, gloo._devices = self._timeout, [backends.ProcessGroupGloo.create_device(hostname=self._host)]
        return backends.ProcessGroupGloo(store, of.member, of.size, gloo)

    def _broadcast(self, data: torch.Tensor) -> None:
        options = dist.distributed_c10d.BroadcastOptions()
        options.rootRank = 0
        self._group = self._group or self._join()
        self._group.broadcast([data], options).wait(self._timeout)

    def _own_stream(self) -> Any:
        """So that the transfer does not queue behind training or sampling."""
        return torch.cuda.stream(torch.cuda.Stream() if self._of.device == "cuda" else None)

    def send(self, publisher: Publisher, part: Part) -> None:
        """For a thread of its own. Engines report a failure, so here it is only logged."""
        try:
            with self._own_stream():
                for chunk in part.chunks:
                    data = publisher.find(chunk.digest)[1] or bytearray(chunk.size)  # Superseded, if it is gone.
                    self._broadcast(torch.frombuffer(data, dtype=torch.uint8).to(self._of.device))
        except RuntimeError:
            log.exception("The broadcast of weights failed")

    def receive(self, receiver: Receiver, part: Part) -> None:
        with self._own_stream():
            landing = torch.empty(
                max(CHUNK_BYTES, *(c.size for c in part.chunks), 0), dtype=torch.uint8, device=self._of.device
            )
            for chunk in part.chunks:
                self._broadcast(landing[: chunk.size])
                receiver.accept(chunk, FULL, landing[: chunk.size].cpu().numpy().data)
