"""The HTTP side of the gateway. What stands behind a key is the caller's affair."""

import asyncio
import hashlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from jinja2 import TemplateError

from rl.core.api import Policy, within_limit
from rl.core.errors import ContextOverflow
from rl.core.types import Reply
from rl.rollout.gateway import chat_completions as wire
from rl.rollout.gateway.chat_completions import ChatRequest, Refusal

log = logging.getLogger(__name__)
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_BODY_S = 60


def digest(key: str) -> bytes:
    """Keys are looked up by this, so the time that a lookup takes says nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def key_of(request: web.Request) -> bytes:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    return digest(key.strip() if scheme.lower() == "bearer" else "")


async def body_of(request: web.Request, model: type[Any]) -> Any:
    try:
        if (request.content_length or 0) > request.client_max_size:
            raise web.HTTPRequestEntityTooLarge(request.client_max_size, request.content_length or 0)
        async with asyncio.timeout(_BODY_S):
            return wire.read(model, await request.read())
    except TimeoutError as error:
        raise Refusal(408, "timeout", f"The body did not arrive within {_BODY_S} s.") from error


async def sample(policy: Policy, chat: ChatRequest) -> list[Reply]:
    messages = [message.plain() for message in chat.messages]
    tools = None if chat.tool_choice == "none" else chat.tools or None
    limit = within_limit(policy, chat.max_completion_tokens or chat.max_tokens)
    calls = (policy.chat(messages, tools=tools, max_new_tokens=limit, stop=chat.stop) for _ in range(chat.n or 1))
    try:
        return await asyncio.gather(*calls)
    except ContextOverflow as error:
        text = f"This model's maximum context length is exceeded: {error}. Please reduce the length of the messages."
        raise Refusal(400, "context_length_exceeded", text) from error
    except TemplateError as error:
        raise Refusal(400, "invalid_request", f"The model's chat template refuses these messages: {error}") from error


def respond(name: str, chat: ChatRequest, replies: list[Reply], **extra: Any) -> web.Response:
    whole = wire.completion(name, chat, replies) | extra
    if not chat.stream:
        return web.json_response(whole)
    return web.Response(text="".join(wire.events(whole, chat)), content_type="text/event-stream")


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
        refusal = Refusal(500, "internal_error", "The request failed. The server's log has the cause.")
    headers = {"Retry-After": str(refusal.retry_s)} if refusal.retry_s else {}
    return web.json_response(refusal.to_json(), status=refusal.status, headers=headers)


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
