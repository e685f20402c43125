"""A model behind an OpenAI-compatible endpoint, with retries and a rate limit."""

import asyncio
import copy
import json
import re
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import httpx

from rl.config.recipe import FrozenConfig
from rl.core.errors import ContextOverflow, InfrastructureError, Outage, UserError
from rl.core.types import END_THINK, THINK, Call, Message, Reply
from rl.engine.protocol import Sampling

_TOO_LONG = re.compile(r"context.(length|window|size)|too (long|large)|maximum.{0,20}(length|tokens)", re.IGNORECASE)
_HTTP_HEADERS = ("host", "content-length", "accept-encoding")

_answered_at_failures: ContextVar[list[int]] = ContextVar("answered_at_failures")
"""For the request in hand: how many others had been answered each time that the server failed it."""


class _Sender(httpx.AsyncClient):
    """Sends each of the SDK's attempts, retries included, under the rate limit and the deadline."""

    def __init__(self, config: FrozenConfig, key: str) -> None:
        super().__init__(limits=httpx.Limits(max_connections=config.concurrency))
        self._config, self._key = config, key
        self._next_start = 0.0
        self.answered = 0

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        # The SDK adds headers from OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and the like, which are not for this server.
        headers = {name: request.headers[name] for name in _HTTP_HEADERS}
        request.headers = httpx.Headers(headers | {"content-type": "application/json", "user-agent": "inflight"})
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"
        if self._config.requests_per_minute:
            start = max(self._next_start, time.monotonic())
            self._next_start = start + 60 / self._config.requests_per_minute
            await asyncio.sleep(start - time.monotonic())
        try:
            # The SDK's timeout is for each read, so a server that trickles bytes would never meet it.
            async with asyncio.timeout(self._config.request_timeout_s):
                response = await super().send(request, **options)
        except TimeoutError as error:
            raise httpx.ReadTimeout(f"after {self._config.request_timeout_s:g} s") from error
        if response.is_success:
            self.answered += 1
        else:
            _answered_at_failures.get().append(self.answered)
        return response


class Endpoint:
    """A chat completions URL. The OpenAI SDK makes the requests, retries them and obeys Retry-After."""

    def __init__(self, config: FrozenConfig) -> None:
        import openai

        assert config.url
        self._config = config
        url, self._key = httpx.URL(config.url), (config.api_key or "").strip()
        self._url = url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
        self._name = str(self._url.copy_with(userinfo=b"", query=None))  # Safe to log.
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"the api_key for {self._name} holds a character that no key has. Copy it again")
        self._sender = _Sender(config, self._key)
        self._client = openai.AsyncOpenAI(
            api_key="unused",  # The SDK requires one, and the sender replaces it.
            base_url=self._name,
            max_retries=config.retries,
            timeout=None,
            http_client=self._sender,  # type: ignore[arg-type]
        )
        self._slots = asyncio.Semaphore(config.concurrency)

    async def reply(self, messages: list[Message], tools: list[dict[str, Any]] | None, sampling: Sampling) -> Reply:
        optional = {"tools": tools, "stop": list(sampling.stop), "top_p": sampling.top_p % 1, "top_k": sampling.top_k}
        body = {
            "model": self._config.model,
            "messages": messages,
            "temperature": sampling.temperature,
            "max_tokens": sampling.max_new_tokens,
            **{key: value for key, value in optional.items() if value},
            **self._config.extra_body,
        }
        async with self._slots:
            response = await self._post({key: value for key, value in body.items() if value is not None})
        try:
            completion = json.loads(response)
            choice = completion["choices"][0]
            calls = map(_call_text, choice["message"].get("tool_calls") or ())
            text = "\n".join(filter(None, [choice["message"].get("content"), *calls]))
            usage = completion.get("usage") or {}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InfrastructureError(f"{self._name} sent no chat completion: {self._excerpt(response)}") from error
        if reasoning := choice["message"].get("reasoning_content") or choice["message"].get("reasoning"):
            text = f"{THINK}{reasoning}{END_THINK}{text}"
        counts = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
        return Reply(text, "length" if choice.get("finish_reason") == "length" else "stop", False, tools, *counts)

    async def _post(self, body: dict[str, Any]) -> str:
        import openai

        _answered_at_failures.set([])
        # The SDK's errors are not chained, because they quote the server, which may quote the key.
        try:
            return await self._client.post(str(self._url), body=body, cast_to=str)
        except openai.APIConnectionError as error:
            cause = f"{type(error.__cause__).__name__} {error.__cause__}".strip()
            raise Outage(f"{self._name} gave no answer ({cause})") from None
        except openai.APIStatusError as error:
            raise self._failure(error.status_code, error.response.text) from None

    def _failure(self, status: int, text: str) -> Exception:
        cause = f"status {status}: {self._excerpt(text)}"
        if status >= 500 or status in (408, 409, 429):
            # A server that fails on one request while it answers others is not down.
            only_this = status == 500 and self._sender.answered > _answered_at_failures.get()[0]
            return (InfrastructureError if only_this else Outage)(f"{self._name} gave no answer ({cause})")
        if status == 413 or _TOO_LONG.search(text):
            return ContextOverflow(cause)
        if self._sender.answered and status == 400:  # Other requests were fine, so it is this one's text.
            return ValueError(f"{self._name} refused the request with {cause}")
        return UserError(f"{self._name} refused the request with {cause}. Check its url, model and api_key")

    def _excerpt(self, text: str) -> str:
        shown = text.replace(self._key, "<secret>") if self._key else text
        return " ".join(shown.split())[:200]


def _call_text(call: dict[str, Any]) -> str:
    """As the model wrote it, so that arguments which are not JSON stay a malformed call."""
    return f"<tool_call>\n{json.dumps({key: call['function'].get(key) for key in ('name', 'arguments')})}\n</tool_call>"


class EndpointPolicy:
    """The `Policy` of one episode. An endpoint gives text without tokens, so its calls cannot be trained."""

    def __init__(self, endpoint: Endpoint, sampling: Sampling) -> None:
        self._endpoint, self._sampling, self.max_new_tokens = endpoint, sampling, sampling.max_new_tokens
        self.calls: list[Call] = []

    async def chat(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
        train: bool = True,
    ) -> Reply:
        messages = copy.deepcopy(list(messages))
        sampling = self._sampling.narrowed(max_new_tokens or self.max_new_tokens, stop)
        reply = await self._endpoint.reply(messages, tools, sampling)
        self.calls.append(Call(**vars(reply), messages=messages, train=train))
        return reply
