"""Forming the learner's process group."""

import datetime
import ipaddress
import os
import socket
import tempfile
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Rendezvous:
    """Where ranks meet. Made on rank 0, by `open`."""

    host: str
    port: int = 0
    listener: int | None = None
    file: str | None = None

    @classmethod
    def open(cls, host: str) -> "Rendezvous":
        if ipaddress.ip_address(host).is_loopback:
            # torch's TCP store looks its peers up in DNS, which would leave the machine.
            descriptor, path = tempfile.mkstemp(prefix="rl-ranks-")
            os.close(descriptor)
            return cls(host, file=path)
        listener = socket.create_server((host, 0))  # Left to itself, the store would listen on every address.
        return cls(host, listener.getsockname()[1], listener.detach())

    def join(self, rank: int, ranks: int, device: str, timeout_s: float) -> None:
        os.environ.update(DS_ACCELERATOR=device, RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")
        import deepspeed

        # Building this operator needs a C++ compiler and takes a minute. Gloo does the same work.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        backend, timeout = "nccl" if device == "cuda" else "gloo", datetime.timedelta(seconds=timeout_s)
        store: torch.distributed.Store
        if self.file:
            store = torch.distributed.FileStore(self.file, ranks)
        else:
            listener = self.listener if rank == 0 else None
            store = torch.distributed.TCPStore(
                self.host, self.port, ranks, rank == 0, timeout, master_listen_fd=listener
            )
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
        deepspeed.init_distributed(dist_backend=backend, auto_mpi_discovery=False, timeout=timeout)
