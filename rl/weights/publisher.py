"""Serving snapshots of the weights to whichever engines ask.

Engines pull, so a dead or slow one holds up nobody, and training goes on while they do.
"""

import hmac
import logging
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import zmq
from torch import Tensor

from rl.weights.layout import Slot
from rl.weights.release import CHUNK_BYTES, Chunk, Part, digest, signature

log = logging.getLogger(__name__)

# An engine may still be fetching the previous version when the next is published.
_KEPT = 2


@dataclass
class _Snapshot:
    buffer: Tensor
    chunks: dict[bytes, memoryview]


class Publisher:
    """Answers `[digest, signature]` with `[digest, b"ok", bytes]`, or `[digest, b"gone", b""]`."""

    def __init__(self, host: str, secret: bytes) -> None:
        self._secret = secret
        self._snapshots: list[_Snapshot] = []
        self._closed = threading.Event()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.MAXMSGSIZE, 1024)
        self.address = f"tcp://{host}:{self._socket.bind_to_random_port(f'tcp://{host}')}"
        self.bytes_sent = 0
        self._thread = threading.Thread(target=self._serve, name="publisher", daemon=True)
        self._thread.start()

    def publish(self, slots: list[Slot], tensors: Iterable[tuple[str, Tensor]]) -> Part:
        """Snapshots the tensors that `slots` names, which must lie side by side. Others are passed over."""
        origin, end = (slots[0].offset, slots[-1].offset + slots[-1].size) if slots else (0, 0)
        reusable = self._snapshots.pop(0).buffer if len(self._snapshots) == _KEPT else None
        if reusable is None or len(reusable) != end - origin:
            reusable = torch.zeros(end - origin, dtype=torch.uint8)
        snapshot = _Snapshot(reusable, {})
        by_name = {slot.name: slot for slot in slots}
        for name, tensor in tensors:
            if name in by_name:
                by_name[name].view(snapshot.buffer, origin).copy_(tensor.detach())
        memory, chunks = snapshot.buffer.numpy().data, []
        for start in range(0, len(memory), CHUNK_BYTES):
            data = memory[start : start + CHUNK_BYTES]
            chunks.append(Chunk(origin + start, len(data), digest(data)))
            snapshot.chunks[chunks[-1].digest] = data
        self._snapshots.append(snapshot)
        return Part(self.address, tuple(chunks))

    def _serve(self) -> None:
        while not self._closed.is_set():
            if not self._socket.poll(200):
                continue
            peer, *request = self._socket.recv_multipart()
            if len(request) != 2 or not hmac.compare_digest(request[1], signature(self._secret, request[0])):
                log.warning("Ignored a request for weights that was not signed with this run's secret.")
                continue
            found = [s.chunks[request[0]] for s in tuple(self._snapshots) if request[0] in s.chunks]
            data = found[-1] if found else b""
            self.bytes_sent += len(data)
            self._socket.send_multipart([peer, request[0], b"ok" if found else b"gone", data], copy=False)
        self._socket.close()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=5)
