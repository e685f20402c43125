"""Fetching a version into a staging buffer, beside the weights that are serving, and relaying it onwards."""

import functools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import numpy as np
import zmq

from rl.core.errors import NoWeights, RunError, Superseded, TransferFault
from rl.weights import delta
from rl.weights.layout import SharedBuffer
from rl.weights.manifest import Chunk, Part, Relay, WeightManifest, digest
from rl.weights.server import ABSENT, DELTA, FULL, THREADS, TRANSPORT, Answer, ChunkServer, ask, connect

log = logging.getLogger(__name__)

_WINDOW = 4  # Chunks that each thread asks for at once, which bounds the memory in transit.
_MAX_LANES = 64
_TRIES = 3
_ASK_AGAIN_S = 0.01
_LOOK_UP_S = 0.2


class Receiver(ChunkServer):
    """Serves each chunk as soon as it is verified, so a version flows through a tree of engines without waiting."""

    def __init__(
        self,
        secret: bytes,
        timeout_s: float = 120.0,
        host: str = "127.0.0.1",
        deltas: delta.Mode = "auto",
        shared_memory: bool = True,
    ) -> None:
        """With `shared_memory`, it copies from the snapshots of ranks on this node, unless deltas are `always`."""
        self._timeout_s, self._choice = timeout_s, delta.Choice(deltas)
        self._shared_memory = shared_memory and deltas != "always"
        self._held: dict[int, Chunk] = {}
        self._by_digest: dict[bytes, memoryview] = {}
        self._deltas: dict[tuple[bytes, bytes], bytes] = {}
        self._manifest: WeightManifest | None = None
        self._counting, self._giving_up = threading.Lock(), threading.Event()
        self.buffer: SharedBuffer | None = None
        self.bytes_received = self.bad_chunks = 0
        self.abandoned = -1
        """Fetching this version or an earlier one raises `Superseded`. Any thread may set it."""
        super().__init__(host, secret, self._relay)

    def _relay(self, wanted: bytes, held: bytes) -> Answer:
        if coded := self._deltas.get((wanted, held)):
            return DELTA, coded
        return (ABSENT, b"") if (data := self._by_digest.get(wanted)) is None else (FULL, data)

    def fetch(self, manifest: WeightManifest, relay: Relay | None = None, afresh: bool = False) -> int:
        """Brings `buffer` to `manifest`, every chunk verified. Returns the bytes that had to travel.

        What is not on this node it asks of `relay`, another engine, for as long as that keeps up, and then of
        all ranks at once. `afresh` trusts nothing that it holds.
        """
        self._begin(manifest, afresh)
        if self._shared_memory:
            self._in_lanes([(functools.partial(self._copy, part), part.chunks) for part in manifest.parts])
        missing = self._missing(chunk for part in manifest.parts for chunk in part.chunks)
        if not missing:
            return self.bytes_received
        began = time.monotonic()
        deltas = self._choice.wants_deltas() and any(chunk.offset in self._held for chunk in missing)
        if relay:
            try:
                self._in_lanes([(functools.partial(self._pull, relay.address, deltas, relay.patience_s), missing)])
            except RunError as error:
                log.warning("Asking the learner instead of another engine: %s", error)
        self._in_lanes([(functools.partial(self._pull, p.address, deltas, None), p.chunks) for p in manifest.parts])
        self._choice.record(deltas, sum(chunk.size for chunk in missing), time.monotonic() - began)
        return self.bytes_received

    def ask_transports(self, manifest: WeightManifest, message: bytes) -> list[bytes]:
        """Gives a message to the transport of every rank, and returns their answers."""
        sockets = [connect(part.address, 0) for part in manifest.parts]
        try:
            for socket in sockets:
                ask(socket, self._secret, TRANSPORT, message)
            deadline, answers = time.monotonic() + self._timeout_s, []
            for socket, part in zip(sockets, manifest.parts, strict=True):
                if not self._answers_by(socket, deadline, manifest):
                    raise _silence(part.address, self._timeout_s)
                kind, answer = socket.recv_multipart()
                if kind == ABSENT:
                    raise TransferFault(f"{part.address} refused: {answer.decode(errors='replace')}", lasting=True)
                answers.append(answer)
            return answers
        finally:
            for socket in sockets:
                socket.close()

    def _begin(self, manifest: WeightManifest, afresh: bool) -> None:
        if self.buffer is None or self.buffer.size != manifest.layout.size:
            self.buffer, afresh = SharedBuffer(manifest.layout.size), True
        # If the chunks now lie elsewhere, what was held will be partly overwritten.
        sizes = {} if afresh else {chunk.offset: chunk.size for part in manifest.parts for chunk in part.chunks}
        self._held = {offset: chunk for offset, chunk in self._held.items() if sizes.get(offset) == chunk.size}
        self._by_digest = {chunk.digest: self._memory(chunk) for chunk in self._held.values()}
        self._manifest, self._deltas, self.bytes_received, self.bad_chunks = manifest, {}, 0, 0

    def _missing(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        return [chunk for chunk in chunks if self._held.get(chunk.offset) != chunk]

    def _in_lanes(self, sources: Sequence[tuple[Callable[[list[Chunk]], None], Iterable[Chunk]]]) -> None:
        """Fetches from all sources at once, with enough threads for each to keep the cores busy."""
        lanes = -(-THREADS // len(sources))
        shares = [(fetch, self._missing(chunks)[lane::lanes]) for fetch, chunks in sources for lane in range(lanes)]
        with ThreadPoolExecutor(_MAX_LANES, "weights") as pool:
            running = [pool.submit(fetch, chunks) for fetch, chunks in shares if chunks]
            ended, _ = wait(running, return_when=FIRST_EXCEPTION)
            self._giving_up.set()
        self._giving_up.clear()
        for lane in ended:
            lane.result()

    def _copy(self, part: Part, chunks: list[Chunk]) -> None:
        """From the rank's own memory, if it is on this node. A chunk that it has overwritten stays missing."""
        descriptor = part.place.open() if part.place else None
        if descriptor is None:
            return
        try:
            for chunk in chunks:
                self._forget(chunk.offset)
                os.preadv(descriptor, [self._memory(chunk)], chunk.offset - part.chunks[0].offset)
                if not self._keep(chunk, chunk.size):
                    return
        finally:
            os.close(descriptor)

    def accept(self, chunk: Chunk, kind: bytes, data: memoryview) -> bool:
        """Stores a chunk or applies its delta. Returns whether the result has the right digest."""
        assert self._manifest
        old, memory = self._forget(chunk.offset), self._memory(chunk)
        try:
            if kind == DELTA:
                delta.apply(memory, bytes(data), self._manifest.layout.slots[0].dtype.itemsize)
            else:
                # numpy releases the interpreter's lock for the copy.
                np.copyto(np.frombuffer(memory, np.uint8), np.frombuffer(data, np.uint8))
            if not self._keep(chunk, len(data)):
                raise ValueError("it failed its digest")
        except ValueError as error:
            log.warning("The chunk at byte %d is unusable: %s", chunk.offset, error)
            with self._counting:
                self.bad_chunks += 1
            return False
        if old and kind == DELTA:
            self._deltas[chunk.digest, old.digest] = bytes(data)
        return True

    def _forget(self, offset: int) -> Chunk | None:
        """For a chunk that is about to be overwritten."""
        old = self._held.pop(offset, None)
        if old:
            self._by_digest.pop(old.digest, None)
        return old

    def _keep(self, chunk: Chunk, travelled: int) -> bool:
        """Counts the chunk as held, if the buffer now has its digest."""
        with self._counting:
            self.bytes_received += travelled
        if digest(self._memory(chunk)) != chunk.digest:
            return False
        self._held[chunk.offset], self._by_digest[chunk.digest] = chunk, self._memory(chunk)
        return True

    def _memory(self, chunk: Chunk) -> memoryview:
        assert self.buffer
        return self.buffer.memory[chunk.offset : chunk.offset + chunk.size]

    def _answers_by(self, socket: zmq.Socket[bytes], deadline: float, manifest: WeightManifest) -> bool:
        while (left_s := deadline - time.monotonic()) > 0:
            if manifest.version <= self.abandoned or self._giving_up.is_set():
                raise Superseded
            if socket.poll(int(1000 * min(left_s, _LOOK_UP_S))):
                return True
        return False

    def _pull(self, address: str, deltas: bool, relay_patience_s: float | None, chunks: list[Chunk]) -> None:
        assert self._manifest
        wanted, asked = deque((chunk, 1) for chunk in chunks), deque[tuple[Chunk, int]]()
        timeout_s = relay_patience_s or self._timeout_s
        with connect(address, max(chunk.size for chunk in chunks)) as socket:
            deadline = time.monotonic() + timeout_s
            while wanted or asked:
                while wanted and len(asked) < _WINDOW:
                    chunk, tries = wanted.popleft()
                    # After a failure nothing is held there, so the chunk comes whole.
                    old = self._held.get(chunk.offset)
                    ask(socket, self._secret, chunk.digest, old.digest if old and deltas else b"")
                    asked.append((chunk, tries))
                if not self._answers_by(socket, deadline, self._manifest):
                    raise _silence(address, timeout_s)
                chunk, tries = asked.popleft()
                kind, data = socket.recv_multipart(copy=False)
                if kind.bytes == ABSENT:
                    if relay_patience_s is None:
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


def _silence(address: str, timeout_s: float) -> NoWeights:
    return NoWeights(
        f"No weights arrived from {address} for {timeout_s:g} s. "
        "Engines must be able to reach the learner's node, and each other's, on any TCP port."
    )
