"""Where the members of a process group meet."""

import datetime
import ipaddress
import os
import socket
import tempfile
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Rendezvous:
    """Made on member 0, by `open`."""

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

    def discard(self) -> None:
        """For one that nobody will join."""
        if self.file:
            os.unlink(self.file)
        elif self.listener is not None:
            os.close(self.listener)

    def store(self, member: int, size: int, timeout: datetime.timedelta) -> torch.distributed.Store:
        if self.file:
            store = torch.distributed.FileStore(self.file, size)
            store.set_timeout(timeout)
            return store
        listener = self.listener if member == 0 else None
        return torch.distributed.TCPStore(self.host, self.port, size, member == 0, timeout, master_listen_fd=listener)
