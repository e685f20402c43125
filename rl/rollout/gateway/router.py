"""One server for all of a worker's episodes. A request's key says whose policy answers it."""

import asyncio
import functools
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from rl.core.api import Policy
from rl.core.errors import INFRASTRUCTURE, EngineLost
from rl.core.types import Message
from rl.rollout.gateway import server, wire
from rl.rollout.gateway.messages import MessagesBody
from rl.rollout.gateway.refusal import Refusal
from rl.rollout.gateway.request import Answer, ModelRequest
from rl.rollout.gateway.responding import respond
from rl.rollout.gateway.responses import ResponsesBody
from rl.rollout.gateway.sampling import count_tokens, sample
from rl.rollout.listener import Listener

_MAX_BYTES = 16 << 20


@dataclass
class Connection:
    """One episode's policy, and the requests that it is serving."""

    policy: Policy
    gateway: Any
    max_calls: int
    failure: Exception | None = None
    requests: set[asyncio.Task[Any]] = field(default_factory=set)
    conversations: dict[str, list[Message]] = field(default_factory=dict)
    """By the id of each response that a later one may continue. `max_calls` bounds them."""

    def admit(self, request: ModelRequest) -> ModelRequest:
        """Counts its calls, and gives it the conversation that it continues."""
        if request.previous:
            if request.previous not in self.conversations:
                raise server.unknown_previous(request.previous, "It must be of this episode, and have been stored.")
            request = request.continuing(self.conversations[request.previous])
        if self.gateway.calls + request.replies > self.max_calls:
            self.gateway.refused = "calls"
            raise Refusal(400, "episode_limit", f"An episode may make {self.max_calls} calls.")
        self.gateway.calls += request.replies
        return request

    async def answer(self, request: ModelRequest, response_id: str | None, listeners: list[Listener]) -> list[Answer]:
        """Only a request of the Responses API has a `response_id`."""
        try:
            answers = await sample(self.policy, request, listeners)
        except Refusal as refusal:
            if refusal.code == "context_length_exceeded":
                self.gateway.refused, self.gateway.overflow = "context", str(refusal.__cause__)
            raise
        except (*INFRASTRUCTURE, EngineLost) as error:
            self.failure = error
            raise
        self.gateway.refused = None
        self.gateway.incomplete = response_id is not None and answers[0].reply.truncated
        self.gateway.tokens += sum(answer.reply.context_tokens + answer.reply.sampled_tokens for answer in answers)
        if response_id and request.store:
            self.conversations[response_id] = [*request.messages[request.instructions :], answers[0].message]
        return answers


class GatewayRouter:
    """Listens for as long as the event loop runs."""

    def __init__(self, listener: socket.socket) -> None:
        self.port: int = listener.getsockname()[1]
        self._connections: dict[bytes, Connection] = {}
        self.task = asyncio.create_task(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        routes = server.model_routes(self._answer, self._count, self._models)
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

    def _connection(self, http: web.Request) -> Connection:
        if not (connection := self._connections.get(server.key_of(http))):
            raise Refusal(401, "invalid_api_key", "This key is wrong, or its episode has ended.")
        return connection

    async def _read(self, kind: type[wire.M], http: web.Request) -> tuple[Connection, wire.M]:
        self._connection(http)
        body = await server.body_of(http, kind)
        return self._connection(http), body  # The episode may have ended meanwhile.

    async def _models(self, http: web.Request) -> web.Response:
        return server.models(self._connection(http).gateway.model)

    async def _count(self, http: web.Request) -> web.Response:
        connection, body = await self._read(MessagesBody, http)
        return web.json_response({"input_tokens": count_tokens(connection.policy, body.request())})

    async def _answer(self, kind: type[wire.Body], http: web.Request) -> web.StreamResponse:
        connection, body = await self._read(kind, http)
        # Ids are counted, and not random, so that an episode that is replayed sends the same contexts.
        serial = str(connection.gateway.calls + 1)
        writer = body.writer(serial)
        request = connection.admit(body.request())
        response_id = body.response_id(serial) if kind is ResponsesBody else None
        responding = asyncio.create_task(
            respond(http, request, writer, functools.partial(connection.answer, request, response_id))
        )
        connection.requests.add(responding)
        try:
            return await responding
        finally:
            connection.requests.discard(responding)
