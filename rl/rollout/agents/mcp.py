"""The tools of an MCP server, for the length of an episode."""

import asyncio
import functools
import importlib.util
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from rl.core.concurrency import to_the_end
from rl.core.errors import InfrastructureError, UserError, describe
from rl.core.plugins import split_command
from rl.rollout.agents.tools import Tool

_CONNECT_S = 120
_CONNECTION_CLOSED = -32000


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
            http = await cleanup.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=timeout))
            transport = streamable_http_client(words[0], http_client=http)
        else:
            path = f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}"
            command = mcp.StdioServerParameters(command=words[0], args=words[1:], env={"PATH": path})
            transport = mcp.stdio_client(command, cleanup.enter_context(os.fdopen(os.dup(2), "w")))
        yield await cleanup.enter_async_context(mcp.Client(transport))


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

    try:
        result = await client.call_tool(name, arguments)
    except MCPError as error:
        raise (InfrastructureError if error.code == _CONNECTION_CLOSED else ValueError)(error.message) from error
    text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
    if result.is_error:
        raise ValueError(text)
    return text or result.structured_content
