"""One port of the host, made reachable inside a sandbox that has no network. It needs only a command's pipes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from rl.core.errors import InfrastructureError
from rl.sandbox.process import Launch, launched
from rl.sandbox.relay_inside import HEADER
from rl.sandbox.supervised import ImageLaunch

log = logging.getLogger(__name__)
_SOURCE = Path(__file__).with_name("relay_inside.py").read_text()
_START_S = 120
_CHUNK = 1 << 16
_MAX_CONNECTIONS = 128


@asynccontextmanager
async def relay(launch: Launch, port: int) -> AsyncIterator[int]:
    if isinstance(launch, ImageLaunch):
        handle = launched(launch.python(_SOURCE, folder="/"), ["relay"])
    else:
        handle = launched(launch, ["python3", "-I", "-S", "-c", _SOURCE])
    frames, loop = asyncio.StreamReader(), asyncio.get_running_loop()
    reading, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(frames), handle.stdout)
    writing, flow = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), handle.stdin
    )
    carrier = None
    try:
        try:
            inner = int(await asyncio.wait_for(frames.readline(), _START_S))
        except (ValueError, TimeoutError) as error:
            raise InfrastructureError("The relay did not start in the sandbox, which needs python3.") from error
        carrier = asyncio.create_task(_carry(frames, asyncio.StreamWriter(writing, flow, None, loop), port))
        yield inner
    finally:
        handle.kill()
        reading.close()
        writing.close()
        if handle.stderr:
            handle.stderr.close()
        if carrier:
            carrier.cancel()
            await asyncio.wait([carrier])


async def _carry(frames: asyncio.StreamReader, back: asyncio.StreamWriter, port: int) -> None:
    """What comes from inside is not trusted: it can name no destination, and its sizes are bounded."""
    connections: dict[int, asyncio.StreamWriter] = {}

    async def inward(number: int, reader: asyncio.StreamReader) -> None:
        data = b"."
        while data:
            try:
                data = await reader.read(_CHUNK)
            except OSError:  # Reset, which ends this one connection like a close.
                data = b""
            back.write(HEADER.pack(number, len(data)) + data)
            await back.drain()

    try:
        async with asyncio.TaskGroup() as group:
            while True:
                number, size = HEADER.unpack(await frames.readexactly(HEADER.size))
                if size > _CHUNK:
                    raise ConnectionError("a frame is too large")
                data = await frames.readexactly(size)
                if data and number not in connections and len(connections) < _MAX_CONNECTIONS:
                    reader, connections[number] = await asyncio.open_connection("127.0.0.1", port)
                    group.create_task(inward(number, reader))
                if number not in connections:
                    back.write(HEADER.pack(number, 0))
                    await back.drain()
                elif data:
                    connections[number].write(data)
                    with suppress(OSError):  # `inward` tells the client.
                        await connections[number].drain()
                else:
                    connections.pop(number).close()
    except* (asyncio.IncompleteReadError, OSError) as ended:
        log.info("A relay ended, so its harness can no longer reach the gateway: %r", ended.exceptions[0])
        back.close()
    finally:
        for connection in connections.values():
            connection.close()
