"""Fetching a release into a staging buffer, beside the weights that are serving, and relaying it onwards."""

import logging
import time
from collections import deque
from collections.abc import Iterable

import zmq

from rl.core.errors import NoWeights, RunError, Superseded
from rl.weights import delta
from rl.weights.layout import SharedBuffer
from rl.weights.release import Chunk, Relay, Release, digest, signature
from rl.weights.server import ABSENT, DELTA, FULL, Answer, ChunkServer

log = logging.getLogger(__name__)

_WINDOW = 8  # Chunks asked for at once, which bounds the memory in transit.
_TRIES = 3
_ASK_AGAIN_S = 0.01
_LOOK_UP_S = 0.2


class Receiver(ChunkServer):
    """Serves each chunk as soon as it is verified, so a version flows through a tree of engines without waiting."""

    def __init__(self, secret: bytes, timeout_s: float = 120.0, host: str = "127.0.0.1") -> None:
        self._timeout_s = timeout_s
        self._held: dict[int, Chunk] = {}
        self._by_digest: dict[bytes, memoryview] = {}
        self._deltas: dict[tuple[bytes, bytes], bytes] = {}
        self._release: Release | None = None
        self.buffer: SharedBuffer | None = None
        self.bytes_received = self.bad_chunks = 0
        self.abandoned = -1
        """Fetching this version or an earlier one raises `Superseded`. Any thread may set it."""
        super().__init__(host, secret, self._relay)

    def _relay(self, wanted: bytes, held: bytes) -> Answer:
        if coded := self._deltas.get((wanted, held)):
            return DELTA, coded
        return (ABSENT, b"") if (data := self._by_digest.get(wanted)) is None else (FULL, data)

    def begin(self, release: Release, afresh: bool = False) -> None:
        if afresh:
            self._held = {}
        elif release is self._release:
            return
        if self.buffer is None or self.buffer.size != release.layout.size:
            self.buffer, self._held = SharedBuffer(release.layout.size), {}
        # If the chunks now lie elsewhere, what was held will be partly overwritten.
        sizes = {chunk.offset: chunk.size for part in release.parts for chunk in part.chunks}
        self._held = {offset: chunk for offset, chunk in self._held.items() if sizes.get(offset) == chunk.size}
        self._by_digest = {chunk.digest: self._memory(chunk) for chunk in self._held.values()}
        self._release, self._deltas, self.bytes_received, self.bad_chunks = release, {}, 0, 0

    def fetch(self, release: Release, relay: Relay | None = None) -> int:
        """Brings `buffer` to `release`, every chunk verified. Returns the bytes that had to travel.

        It asks `relay`, another engine, for as long as that keeps up, and the learner for the rest.
        """
        self.begin(release)
        if relay:
            try:
                self._pull(relay.address, (c for part in release.parts for c in part.chunks), relay.patience_s, True)
            except RunError as error:
                log.warning("Asking the learner instead of another engine: %s", error)
        for part in release.parts:
            self._pull(part.address, part.chunks, self._timeout_s, False)
        return self.bytes_received

    def accept(self, chunk: Chunk, kind: bytes, data: memoryview) -> bool:
        """Stores a chunk or applies its delta, if the result has the right digest."""
        assert self._release
        self.bytes_received += len(data)
        old, coded = self._held.get(chunk.offset), bytes(data) if kind == DELTA else None
        if coded:
            try:
                data = delta.decode(self._memory(chunk), coded, self._release.layout.slots[0].dtype.itemsize)
            except ValueError as error:
                log.warning("The chunk at byte %d is unusable: %s", chunk.offset, error)
                self.bad_chunks += 1
                return False
        if digest(data) != chunk.digest:
            log.warning("The chunk at byte %d failed its digest.", chunk.offset)
            self.bad_chunks += 1
            return False
        if old:
            self._by_digest.pop(old.digest, None)
        if old and coded:
            self._deltas[chunk.digest, old.digest] = coded
        self._memory(chunk)[:] = data
        self._held[chunk.offset], self._by_digest[chunk.digest] = chunk, self._memory(chunk)
        return True

    def _memory(self, chunk: Chunk) -> memoryview:
        assert self.buffer
        return memoryview(self.buffer.memory)[chunk.offset : chunk.offset + chunk.size]

    def _answers_by(self, socket: zmq.Socket[bytes], deadline: float) -> bool:
        assert self._release
        while (left_s := deadline - time.monotonic()) > 0:
            if self._release.version <= self.abandoned:
                raise Superseded
            if socket.poll(int(1000 * min(left_s, _LOOK_UP_S))):
                return True
        return False

    def _pull(self, address: str, chunks: Iterable[Chunk], timeout_s: float, is_relay: bool) -> None:
        wanted = deque((chunk, 1) for chunk in chunks if self._held.get(chunk.offset) != chunk)
        asked: deque[tuple[Chunk, int]] = deque()
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        with socket:
            socket.setsockopt(zmq.LINGER, 0)
            socket.setsockopt(zmq.MAXMSGSIZE, max((chunk.size for chunk, _ in wanted), default=0) + 1024)
            socket.connect(address)
            deadline = time.monotonic() + timeout_s
            while wanted or asked:
                while wanted and len(asked) < _WINDOW:
                    chunk, tries = wanted.popleft()
                    # After a failure it asks for the whole chunk, in case the fault is in what it holds.
                    names = [chunk.digest, old.digest if (old := self._held.get(chunk.offset)) and tries == 1 else b""]
                    socket.send_multipart([*names, signature(self._secret, b"".join(names))])
                    asked.append((chunk, tries))
                if not self._answers_by(socket, deadline):
                    raise NoWeights(
                        f"No weights arrived from {address} for {timeout_s:g} s. "
                        "Engines must be able to reach the learner's node, and each other's, on any TCP port."
                    )
                chunk, tries = asked.popleft()
                kind, data = socket.recv_multipart(copy=False)
                if kind.bytes == ABSENT:
                    if not is_relay:
                        raise Superseded
                    wanted.appendleft((chunk, tries))
                    time.sleep(_ASK_AGAIN_S)
                elif self.accept(chunk, kind.bytes, data.buffer):
                    deadline = time.monotonic() + timeout_s
                elif tries < _TRIES:
                    wanted.append((chunk, tries + 1))
                else:
                    raise RunError(
                        f"The weights at byte {chunk.offset} from {address} failed their digest "
                        f"{_TRIES} times. Check the memory of both nodes, and the network between them."
                    )
