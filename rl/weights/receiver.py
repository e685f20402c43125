"""Fetching a release into a staging buffer, beside the weights that are serving."""

import logging
from collections import deque

import zmq

from rl.core.errors import RunError, Superseded
from rl.weights.layout import SharedBuffer
from rl.weights.release import Chunk, Part, Release, digest, signature

log = logging.getLogger(__name__)

_WINDOW = 8  # Chunks asked for at once, which bounds the memory in transit.
_TRIES = 3


class Receiver:
    def __init__(self, secret: bytes, timeout_s: float = 120.0) -> None:
        self._secret = secret
        self._timeout_s = timeout_s
        self._held: dict[int, bytes] = {}
        self.buffer: SharedBuffer | None = None

    def fetch(self, release: Release) -> int:
        """Brings `buffer` to `release`, every chunk verified. Returns the bytes that had to travel."""
        if self.buffer is None or self.buffer.size != release.layout.size:
            self.buffer, self._held = SharedBuffer(release.layout.size), {}
        memory = memoryview(self.buffer.memory)
        self._held = {c.offset: c.digest for p in release.parts for c in p.chunks if self._holds(c)}
        return sum(self._fetch_part(part, memory) for part in release.parts)

    def _holds(self, chunk: Chunk) -> bool:
        return self._held.get(chunk.offset) == chunk.digest

    def _fetch_part(self, part: Part, memory: memoryview) -> int:
        wanted = deque((chunk, 1) for chunk in part.chunks if not self._holds(chunk))
        asked: deque[tuple[Chunk, int]] = deque()
        received = 0
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        with socket:
            socket.setsockopt(zmq.LINGER, 0)
            socket.setsockopt(zmq.MAXMSGSIZE, max((chunk.size for chunk in part.chunks), default=0) + 1024)
            socket.connect(part.address)
            while wanted or asked:
                while wanted and len(asked) < _WINDOW:
                    asked.append(wanted.popleft())
                    name = asked[-1][0].digest
                    socket.send_multipart([name, signature(self._secret, name)])
                if not socket.poll(int(self._timeout_s * 1000)):
                    raise RunError(
                        f"No weights arrived from {part.address} for {self._timeout_s:g} s. "
                        "Engines must be able to reach the learner's node on any TCP port."
                    )
                chunk, tries = asked.popleft()
                *_, status, data = socket.recv_multipart(copy=False)
                if status.bytes == b"gone":
                    raise Superseded
                received += len(data)
                if digest(data.buffer) == chunk.digest:
                    memory[chunk.offset : chunk.offset + chunk.size] = data.buffer
                    self._held[chunk.offset] = chunk.digest
                elif tries < _TRIES:
                    log.warning("The chunk at byte %d failed its digest; asking again.", chunk.offset)
                    wanted.append((chunk, tries + 1))
                else:
                    raise RunError(
                        f"The weights at byte {chunk.offset} from {part.address} failed their digest "
                        f"{_TRIES} times. Check the memory of both nodes, and the network between them."
                    )
        return received
