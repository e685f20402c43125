"""One server for all of a worker's episodes. A request's key says whose policy answers it."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from rl.core.api import Policy
from rl.core.errors import INFRASTRUCTURE, EngineLost
from rl.rollout.gateway import server
from rl.rollout.gateway.chat_completions import ChatRequest, Refusal

_MAX_BYTES = 16 << 20


@dataclass
class Connection:
    """One episode's policy, and the requests that it is serving."""

    policy: Policy
    gateway: Any
    max_calls: int
    failure: Exception | None = None
    requests: set[asyncio.Task[Any]] = field(default_factory=set)


class GatewayRouter:
    """Listens for as long as the event loop runs."""

    def __init__(self, listener: socket.socket) -> None:
        self.port: int = listener.getsockname()[1]
        self._connections: dict[bytes, Connection] = {}
        self.task = asyncio.create_task(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        routes = [web.post("/v1/chat/completions", self._chat), web.get("/v1/models", self._models)]
        with listener:
            async with server.serving(listener, routes, _MAX_BYTES, 0.1):
                await asyncio.Future()

    @contextmanager
    def connected(self, connection: Connection) -> Iterator[None]:
        self._connections[key := server.digest(connection.gateway.api_key)] = connection
        try:
            yield
        finally:
            del self._connections[key]
            for request in connection.requests:
                request.cancel()

    def _connection(self, request: web.Request) -> Connection:
        if not (connection := self._connections.get(server.key_of(request))):
            raise Refusal(401, "invalid_api_key", "This key is wrong, or its episode has ended.")
        return connection

    async def _models(self, request: web.Request) -> web.Response:
        return server.models(self._connection(request).gateway.model)

    async def _chat(self, request: web.Request) -> web.Response:
        self._connection(request)
        chat: ChatRequest = await server.body_of(request, ChatRequest)
        connection = self._connection(request)  # The episode may have ended meanwhile.
        gateway = connection.gateway
        if gateway.calls + (chat.n or 1) > connection.max_calls:
            gateway.refused = "calls"
            raise Refusal(400, "episode_limit", f"An episode may make {connection.max_calls} calls.")
        gateway.calls += chat.n or 1
        name = f"chatcmpl-{gateway.calls}"
        connection.requests.add(sampling := asyncio.create_task(server.sample(connection.policy, chat)))
        try:
            replies = await sampling
        except Refusal as refusal:
            gateway.refused = "context" if refusal.code == "context_length_exceeded" else gateway.refused
            raise
        except (*INFRASTRUCTURE, EngineLost) as error:
            connection.failure = error
            raise
        finally:
            connection.requests.discard(sampling)
        gateway.refused = None
        gateway.tokens += sum(reply.context_tokens + reply.sampled_tokens for reply in replies)
        return server.respond(name, chat, replies)
