"""Asking for chunks, and answering. Learner ranks answer for their snapshots, and engines for each other."""

import functools
import hmac
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import zmq

from rl.weights.manifest import signature

log = logging.getLogger(__name__)

FULL, DELTA, ABSENT = b"full", b"delta", b"absent"
TRANSPORT = b"transport"
"""In place of a wanted digest. The request's second field is then a message for the rank's transport."""
Answer = tuple[bytes, bytes | memoryview]

# Hashing, coding and copying all release the interpreter's lock.
THREADS = min(8, len(os.sched_getaffinity(0)))
_BATCH = 64


@functools.cache
def _context() -> zmq.Context[zmq.Socket[bytes]]:
    return zmq.Context(io_threads=max(1, THREADS // 2))


def connect(address: str, most_bytes: int) -> zmq.Socket[bytes]:
    socket = _context().socket(zmq.DEALER)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.MAXMSGSIZE, most_bytes + 1024)
    socket.connect(address)
    return socket


def ask(socket: zmq.Socket[bytes], secret: bytes, wanted: bytes, held: bytes) -> None:
    socket.send_multipart([wanted, held, signature(secret, wanted + held)])


class ChunkServer:
    """Answers `[wanted digest, held digest, signature]` with `[kind, bytes]`, from `find(wanted, held)`."""

    def __init__(self, host: str, secret: bytes, find: Callable[[bytes, bytes], Answer]) -> None:
        self._secret, self._find = secret, find
        self._closed = threading.Event()
        self._socket = _context().socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.MAXMSGSIZE, 1024)
        self.address = f"tcp://{host}:{self._socket.bind_to_random_port(f'tcp://{host}')}"
        self.bytes_sent = 0
        self._thread = threading.Thread(target=self._serve, name="weights", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with self._socket, ThreadPoolExecutor(THREADS, "weights") as pool:
            while not self._closed.is_set():
                # Answers are made side by side, and leave in the order of their requests.
                answers = [(peer, pool.submit(self._find, wanted, held)) for peer, wanted, held in self._requests()]
                for peer, answer in answers:
                    try:
                        kind, data = answer.result()
                    except Exception:  # The asker's deadline reports it, and other requests are still answered.
                        log.exception("A request for weights could not be answered")
                        continue
                    self.bytes_sent += len(data)
                    # Without a copy, a chunk can be overwritten as it is sent. The receiver's digest catches that.
                    self._socket.send_multipart([peer, kind, data], copy=False)

    def _requests(self) -> list[list[bytes]]:
        """Those that are waiting, or the next to arrive within a moment."""
        requests: list[list[bytes]] = []
        while len(requests) < _BATCH and not self._closed.is_set() and self._socket.poll(0 if requests else 200):
            peer, *fields = self._socket.recv_multipart()
            if len(fields) == 3 and hmac.compare_digest(fields[2], signature(self._secret, fields[0] + fields[1])):
                requests.append([peer, *fields[:2]])
            else:
                log.warning("Ignored a request for weights that was not signed with this run's secret.")
        return requests

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=5)
