"""Answering requests for chunks. Learner ranks do this for their snapshots, and engines for each other."""

import hmac
import logging
import threading
from collections.abc import Callable

import zmq

from rl.weights.release import signature

log = logging.getLogger(__name__)

FULL, DELTA, ABSENT = b"full", b"delta", b"absent"
Answer = tuple[bytes, bytes | memoryview]


class ChunkServer:
    """Answers `[wanted digest, held digest, signature]` with `[kind, bytes]`, from `find(wanted, held)`."""

    def __init__(self, host: str, secret: bytes, find: Callable[[bytes, bytes], Answer]) -> None:
        self._secret, self._find = secret, find
        self._closed = threading.Event()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.MAXMSGSIZE, 1024)
        self.address = f"tcp://{host}:{self._socket.bind_to_random_port(f'tcp://{host}')}"
        self.bytes_sent = 0
        self._thread = threading.Thread(target=self._serve, name="weights", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while not self._closed.is_set():
            if not self._socket.poll(200):
                continue
            peer, *request = self._socket.recv_multipart()
            if len(request) != 3 or not hmac.compare_digest(request[2], signature(self._secret, b"".join(request[:2]))):
                log.warning("Ignored a request for weights that was not signed with this run's secret.")
                continue
            # Without a copy, a chunk can be overwritten as it is sent. The receiver's digest catches that.
            kind, data = self._find(*request[:2])
            self.bytes_sent += len(data)
            self._socket.send_multipart([peer, kind, data], copy=False)
        self._socket.close()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=5)
