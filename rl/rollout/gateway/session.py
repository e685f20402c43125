"""An endpoint in front of one episode's policy."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from rl.core.api import Policy

if TYPE_CHECKING:
    from rl.rollout.gateway.router import GatewayRouter


@dataclass
class Gateway:
    """Where a harness points its client. The key works until the episode ends."""

    port: int
    api_key: str = field(repr=False)
    model: str = "policy"
    calls: int = 0
    tokens: int = 0
    """Of contexts and replies together."""
    refused: str | None = None
    """The limit that its last call ran into: `context` or `calls`."""
    overflow: str = ""
    """What the harness was told of its last call that was too long."""
    incomplete: bool = False
    """Whether its last reply was cut off, and of the Responses API. The Agents SDK raises an error at that."""

    @property
    def base_url(self) -> str:
        """For OpenAI's clients and Anthropic's alike."""
        return f"http://127.0.0.1:{self.port}/v1"


_routers: "WeakKeyDictionary[asyncio.AbstractEventLoop, GatewayRouter]" = WeakKeyDictionary()


@asynccontextmanager
async def gateway(policy: Policy, max_calls: int = 200) -> AsyncIterator[Gateway]:
    """Every call that it serves is one of the episode's. A failure on our side is raised when the block ends."""
    from rl.rollout.gateway.router import Connection, GatewayRouter  # Graders import `rl`, and need no web server.

    loop = asyncio.get_running_loop()
    if loop not in _routers or _routers[loop].task.done():
        _routers[loop] = GatewayRouter(socket.create_server(("127.0.0.1", 0), backlog=1024))
        _routers[loop].task.add_done_callback(lambda _: _routers.pop(loop, None))
    router = _routers[loop]
    connection = Connection(policy, Gateway(router.port, f"sk-{secrets.token_urlsafe(24)}"), max_calls)
    try:
        with router.connected(connection):
            yield connection.gateway
    finally:
        if connection.failure:  # Whatever the harness made of it, it was not the policy's doing.
            raise connection.failure
