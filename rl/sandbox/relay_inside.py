"""The sandbox's end of a relay. Its source is run with `python -c`, so it imports nothing of ours.

It prints its port, and then carries each connection's bytes over its standard streams, in frames of the
connection's number, a length and the bytes. An empty frame ends a connection.
"""

import itertools
import os
import selectors
import socket
import struct
import sys
import threading

HEADER = struct.Struct("<II")
_connections: dict[int, socket.socket] = {}


def _outward(listener: socket.socket) -> None:
    """One thread for all connections, since each would count against the workspace's processes."""
    selector, serial = selectors.DefaultSelector(), itertools.count()
    selector.register(listener, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is listener:
                _connections[number := next(serial)] = listener.accept()[0]
                selector.register(_connections[number], selectors.EVENT_READ, number)
                continue
            try:
                data = _connections[key.data].recv(1 << 16)
            except OSError:  # Reset, which ends it like a close.
                data = b""
            sys.stdout.buffer.write(HEADER.pack(key.data, len(data)) + data)
            sys.stdout.buffer.flush()
            if not data:
                selector.unregister(key.fileobj)
                _connections.pop(key.data).close()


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
    server = socket.create_server(("127.0.0.1", 0))
    print(server.getsockname()[1], flush=True)
    threading.Thread(target=_inward, daemon=True).start()
    _outward(server)
