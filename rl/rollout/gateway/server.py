"""The HTTP side of the gateway. What stands behind a key is the caller's affair."""

import asyncio
import functools
import hashlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from rl.rollout.gateway import messages_writer, openai_fields, wire
from rl.rollout.gateway.chat_completions import ChatBody
from rl.rollout.gateway.messages import MessagesBody
from rl.rollout.gateway.refusal import Refusal, internal_error
from rl.rollout.gateway.responses import ResponsesBody

log = logging.getLogger(__name__)
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Answering = Callable[[type[wire.Body], web.Request], Awaitable[web.StreamResponse]]
_BODY_S = 60
# Anthropic's clients add /v1 to their base address, and OpenAI's expect it there. With both, one address suits all.
_MESSAGES = ("/v1/messages", "/v1/v1/messages")


def model_routes(answer: Answering, count: Handler, models: Handler) -> list[web.RouteDef]:
    """The three APIs. `answer` is told how to read the body."""
    return [
        web.post("/v1/chat/completions", functools.partial(answer, ChatBody)),
        web.post("/v1/responses", functools.partial(answer, ResponsesBody)),
        *(web.post(path, functools.partial(answer, MessagesBody)) for path in _MESSAGES),
        *(web.post(f"{path}/count_tokens", count) for path in _MESSAGES),
        web.get("/v1/models", models),
    ]


def digest(key: str) -> bytes:
    """Keys are looked up by this, so the time that a lookup takes says nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def key_of(request: web.Request) -> bytes:
    """Anthropic's clients have a header of their own. Where a request has both, its API's usual one counts."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    bearer, anthropics = token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    key = (anthropics or bearer) if request.path.startswith(_MESSAGES) else (bearer or anthropics)
    return digest(key.strip())


async def body_of(request: web.Request, model: type[wire.M]) -> wire.M:
    try:
        if (request.content_length or 0) > request.client_max_size:
            raise web.HTTPRequestEntityTooLarge(request.client_max_size, request.content_length or 0)
        async with asyncio.timeout(_BODY_S):
            return wire.read(model, await request.read())
    except TimeoutError as error:
        raise Refusal(408, "timeout", f"The body did not arrive within {_BODY_S} s.") from error


def unknown_previous(name: str, reasons: str) -> Refusal:
    return Refusal(400, "previous_response_not_found", f"previous_response_id: there is no {name[:100]}. {reasons}")


def models(name: str) -> web.Response:
    return web.json_response(
        {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "you"}]}
    )


@web.middleware
async def _as_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as error:
        refusal = error
    except web.HTTPException as error:
        text = f"{error.reason}: {request.method} {request.path[:200]}"
        if error.status == 413:
            text = f"A request may have at most {request.client_max_size:,} bytes."
        refusal = Refusal(error.status, error.reason.lower().replace(" ", "_"), text)
    except Exception:
        log.exception("A request failed")
        if request.writer.output_size:  # A stream has begun, so all that can tell the client is a broken connection.
            raise
        refusal = internal_error()
    api = messages_writer if request.path.startswith(_MESSAGES) else openai_fields
    headers = {"Retry-After": str(refusal.retry_s)} if refusal.retry_s else {}
    return web.json_response(api.error_body(refusal), status=refusal.status, headers=headers)


@asynccontextmanager
async def serving(
    listener: socket.socket, routes: Iterable[web.RouteDef], max_bytes: int, drain_s: float, *middlewares: Any
) -> AsyncIterator[None]:
    """A client that goes away cancels its generation. At the end, requests in hand get `drain_s` to finish."""
    application = web.Application(middlewares=[*middlewares, _as_errors], client_max_size=max_bytes)
    application.add_routes(routes)
    runner = web.AppRunner(
        application, handler_cancellation=True, access_log=None, shutdown_timeout=drain_s, keepalive_timeout=75
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=1024).start()
        yield
    finally:
        await runner.cleanup()
