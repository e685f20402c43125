"""The sandbox's end of a relay. Its source is run with `python -c`, so it imports nothing of ours.

It prints its port, and then carries each connection's bytes over its standard streams, in frames of the
connection's number, a length and the bytes. An empty frame ends a connection.
"""

import itertools
import os
import socket
import struct
import sys
import threading

HEADER = struct.Struct("<II")
_connections: dict[int, socket.socket] = {}
_writing = threading.Lock()


def _outward(number: int, connection: socket.socket) -> None:
    data = b"."
    while data:
        try:
            data = connection.recv(1 << 16)
        except OSError:  # Reset, which ends it like a close.
            data = b""
        with _writing:
            sys.stdout.buffer.write(HEADER.pack(number, len(data)) + data)
            sys.stdout.buffer.flush()
    _connections.pop(number).close()


def _inward() -> None:
    while header := sys.stdin.buffer.read(HEADER.size):
        number, size = HEADER.unpack(header)
        data = sys.stdin.buffer.read(size)
        try:
            _connections[number].sendall(data) if data else _connections[number].shutdown(socket.SHUT_RDWR)
        except (KeyError, OSError):  # The client has gone.
            continue
    os._exit(0)


if __name__ == "__main__":
    threading.stack_size(1 << 18)
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    threading.Thread(target=_inward, daemon=True).start()
    for serial in itertools.count():
        _connections[serial] = listener.accept()[0]
        threading.Thread(target=_outward, args=(serial, _connections[serial]), daemon=True).start()
