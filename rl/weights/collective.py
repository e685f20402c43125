"""A process group of one learner rank and one engine's workers: on NCCL between GPUs, and otherwise on gloo.

Each engine has groups of its own, so one that dies breaks nobody else's.
"""

import datetime
import os
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed import distributed_c10d as backends

from rl.weights.rendezvous import Rendezvous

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
