"""verifiers' `null` harness, run in this process. The library would install and start a program for each turn."""

import argparse
import functools
import ssl
from contextlib import AsyncExitStack
from typing import Any

import httpx
import openai
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.errors import MODEL_TRANSPORT_ERROR_EXIT_CODE
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE

__all__ = ["Chat"]


@functools.cache
def _program() -> dict[str, Any]:
    """The names in the library's own chat program, whose modules work only once they are joined like this."""
    names: dict[str, Any] = {"__name__": "verifiers_chat_program"}
    exec(compile(CHAT_PROGRAM_SOURCE, "<verifiers' chat program>", "exec"), names)
    call_tool = names["call_mcp"]

    async def call_or_blame_the_server(*arguments: Any) -> Any:
        try:
            return await call_tool(*arguments)
        except Exception as error:  # A tool's own errors come as results, so this is the connection's.
            raise vf.ToolsetError(f"a tool server gave no answer: {error!r}") from error

    names["call_mcp"] = call_or_blame_the_server
    return names


def loopback_client() -> httpx.AsyncClient:
    """It needs no proxy, and no certificates, which take long to load. The episode's timeout_s bounds its waits."""
    no_certificates = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.AsyncClient(verify=no_certificates, trust_env=False, timeout=None)


class Chat(NullHarness):
    """Replies, and calls the task's tools, until a reply calls none."""

    async def setup(self, runtime: vf.Runtime) -> None:
        """There is nothing to install."""

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> vf.ProgramResult:
        program = _program()
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        options = argparse.Namespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        async with AsyncExitStack() as cleanup:
            http: Any = await cleanup.enter_async_context(loopback_client())
            client = openai.AsyncOpenAI(
                base_url=endpoint, api_key=secret, http_client=http, max_retries=0, timeout=None
            )
            try:
                tools, dispatch, connections = await program["connect_mcp"]({"mcpServers": servers}, cleanup)
            except Exception as error:
                raise vf.ToolsetError(f"the task's tools could not be listed: {error!r}") from error
            asker = program["Compactor"](client, ctx.model, tools, enabled=False, threshold=None)
            try:
                await program["run_chat_loop"](options, asker, self._opening(data), dispatch, connections, http)
            except SystemExit as error:  # How the program reports a lost connection.
                return vf.ProgramResult(MODEL_TRANSPORT_ERROR_EXIT_CODE, "", repr(error.__cause__))
        return vf.ProgramResult(0, "", "")

    def _opening(self, data: Any) -> list[dict[str, Any]]:
        system_prompt, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        if isinstance(prompt, str):
            return [*messages, {"role": "user", "content": prompt}]
        return [*messages, *map(message_to_wire, prompt or ())]
