"""An engine on the rank's own GPU maps its snapshot, by CUDA IPC. On a CPU, shared memory stands for that."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from rl.weights.layout import SharedBuffer
from rl.weights.snapshot import Bucket, DeviceSnapshot, Share
from rl.weights.transports.base import Transport

Handle = tuple[Callable[..., Tensor], tuple[Any, ...]]
"""A function and its arguments, which map a rank's buffer into another process on that device."""


class IpcTransport(Transport):
    """The ticket is a handle to the rank's buffer."""

    def __init__(self) -> None:
        self._handle: Handle | None = None

    def offer(self, snapshot: DeviceSnapshot) -> Handle:
        if snapshot.place:
            return SharedBuffer.attach, (snapshot.place,)
        if self._handle is None:  # Every version is in the same buffer.
            self._handle = reduce_tensor(snapshot.buffer)
        return self._handle

    def receive(self, shares: Sequence[Share], worker: int) -> Iterator[tuple[Bucket, Tensor]]:
        for share in shares:
            rebuild, arguments = share.ticket
            buffer = rebuild(*arguments)
            sizes = [bucket.size for bucket in share.buckets]
            yield from zip(share.buckets, buffer.split(sizes), strict=True)
            if buffer.is_cuda:  # The mapping must outlive the copies that are made of it.
                torch.cuda.current_stream().synchronize()
