"""The tools of an MCP server, for the length of an episode."""

import asyncio
import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from rl.core.concurrency import to_the_end
from rl.core.errors import InfrastructureError, UserError, describe
from rl.core.plugins import split_command
from rl.rollout.agents.tools import Tool

_CONNECT_S = 120
_PARSE_ERROR, _INVALID_PARAMS, _SERVER_ERROR = -32700, -32602, -32000
# Servers use -32000 for any error of a tool, and the client for a lost connection. Only its wording tells them apart.
_CONNECTION_LOST = ("Connection closed", "SSE stream ended", "HTTP request failed")
_MESSAGE_TYPES = ("application/json", "text/event-stream")

_responses: ContextVar[list[Any]] = ContextVar("responses")
"""The HTTP responses to the call in hand. The client reports a failed one as if the tool had raised an error."""


def require_installed() -> None:
    if not importlib.util.find_spec("mcp"):
        raise UserError("mcp: the package mcp is not installed.\nRun: pip install 'inflight-rl[mcp]'")


@asynccontextmanager
async def server_tools(server: str, headers: dict[str, str]) -> AsyncIterator[list[Tool]]:
    """The client lives in a task of its own, since it would wrap the episode's errors in groups of its own."""
    offered: asyncio.Future[list[Tool]] = asyncio.get_running_loop().create_future()
    over = asyncio.Event()

    async def hold() -> None:
        try:
            async with _client(split_command(server), headers) as client:
                offered.set_result(await _tools(client))
                await over.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise InfrastructureError(f"The MCP server {server} failed: {describe(error)}") from error

    holder = asyncio.create_task(hold())
    try:
        either: list[asyncio.Future[Any]] = [holder, offered]
        await asyncio.wait(either, timeout=_CONNECT_S, return_when=asyncio.FIRST_COMPLETED)
        if not offered.done():
            raise InfrastructureError(f"The MCP server {server} listed no tools within {_CONNECT_S} s.")
        yield offered.result()
    finally:
        over.set()
        if not offered.done():
            holder.cancel()
        await to_the_end(asyncio.ensure_future(asyncio.wait([holder], timeout=_CONNECT_S)))
        if holder.done() and not holder.cancelled():
            holder.result()


@asynccontextmanager
async def _client(words: list[str], headers: dict[str, str]) -> AsyncIterator[Any]:
    import httpx2
    import mcp
    from mcp.client.streamable_http import streamable_http_client

    async with AsyncExitStack() as cleanup:
        if words[0].startswith(("http://", "https://")):
            timeout = httpx2.Timeout(_CONNECT_S, read=None)  # A call has the tool's deadline.
            http = httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks={"response": [_note_response]})
            options: dict[str, Any] = {"http_client": await cleanup.enter_async_context(http)}
            # Early versions lack this. There a network error ends the connection, and no retry can succeed.
            if "keep_open_on_network_error" in inspect.signature(streamable_http_client).parameters:
                options["keep_open_on_network_error"] = True
            transport = streamable_http_client(words[0], **options)
        else:
            path = f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}"
            command = mcp.StdioServerParameters(command=words[0], args=words[1:], env={"PATH": path})
            transport = mcp.stdio_client(command, cleanup.enter_context(os.fdopen(os.dup(2), "w")))
        yield await cleanup.enter_async_context(mcp.Client(transport))


async def _note_response(response: Any) -> None:
    if response.request.method == "POST":
        _responses.get([]).append(response)


async def _tools(client: Any) -> list[Tool]:
    pages = [await client.list_tools()]
    while pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    return [
        Tool(tool.name, tool.description or "", tool.input_schema, functools.partial(_call, client, tool.name))
        for page in pages
        for tool in page.tools
    ]


async def _call(client: Any, name: str, arguments: dict[str, Any]) -> Any:
    from mcp import MCPError

    responses: list[Any] = []
    _responses.set(responses)
    try:
        result = await client.call_tool(name, arguments)
    except MCPError as error:
        if cause := _transport_failure(error, responses):
            raise InfrastructureError(f"The MCP server of the tool {name} failed: {cause}") from error
        raise ValueError(error.message) from error
    text = "\n".join(map(_text, result.content))
    if result.is_error:
        raise ValueError(text)
    return text or result.structured_content


def _transport_failure(error: Any, responses: list[Any]) -> str | None:
    """Why the tool was not reached or its answer was lost. None if the error is the server's answer to this call."""
    if responses:
        status, content_type = responses[-1].status_code, responses[-1].headers.get("content-type", "")
        if status == 413 or (status in (400, 422) and error.code == _INVALID_PARAMS):  # The arguments' doing.
            return None
        if status != 200 or not content_type.lower().startswith(_MESSAGE_TYPES):
            return f"HTTP status {status}: {error.message}"
    is_lost = error.code == _SERVER_ERROR and error.message.startswith(_CONNECTION_LOST)
    return error.message if is_lost or error.code == _PARSE_ERROR else None


def _text(part: Any) -> str:
    """A part of a result. One that holds no text is named, so the policy knows that it was there."""
    if part.type == "text":
        return part.text
    if part.type == "resource":
        return getattr(part.resource, "text", f"[resource {part.resource.uri}]")
    if part.type == "resource_link":
        return f"[resource_link {part.uri}]"
    return f"[{part.type}]"
