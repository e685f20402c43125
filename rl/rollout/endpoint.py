"""A model behind an OpenAI-compatible endpoint, with retries and a rate limit."""

import asyncio
import copy
import json
import random
import re
import time
from collections.abc import Sequence
from typing import Any

import httpx

from rl.config.recipe import FrozenConfig
from rl.core.errors import ContextOverflow, InfrastructureError, Outage, UserError
from rl.core.types import END_THINK, THINK, Call, Message, Reply
from rl.engine.protocol import Sampling

_TOO_LONG = re.compile(r"context.(length|window|size)|too (long|large)|maximum.{0,20}(length|tokens)", re.IGNORECASE)


class Endpoint:
    def __init__(self, config: FrozenConfig) -> None:
        assert config.url
        self._config = config
        url, self._key = httpx.URL(config.url), (config.api_key or "").strip()
        self._url = url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
        self._name = str(self._url.copy_with(userinfo=b"", query=None))  # Safe to log.
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"the api_key for {self._name} holds a character that no key has. Copy it again")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=config.concurrency)
        self._client = httpx.AsyncClient(headers=headers, timeout=None, limits=limits)
        self._slots = asyncio.Semaphore(config.concurrency)
        self._next_start = 0.0
        self._answered = 0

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
            response = await self._persist({key: value for key, value in body.items() if value is not None})
        try:
            choice = response.json()["choices"][0]
            calls = map(_call_text, choice["message"].get("tool_calls") or ())
            text = "\n".join(filter(None, [choice["message"].get("content"), *calls]))
            usage = response.json().get("usage") or {}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InfrastructureError(f"{self._name} sent no chat completion: {self._excerpt(response)}") from error
        if reasoning := choice["message"].get("reasoning_content") or choice["message"].get("reasoning"):
            text = f"{THINK}{reasoning}{END_THINK}{text}"
        counts = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
        return Reply(text, "length" if choice.get("finish_reason") == "length" else "stop", False, tools, *counts)

    async def _persist(self, body: dict[str, Any]) -> httpx.Response:
        wait_s, answered, only_this = 0.0, None, False
        for attempt in range(self._config.retries + 1):
            await asyncio.sleep(wait_s)
            await self._take_turn()
            wait_s = min(30, 0.5 * 2**attempt) * random.uniform(0.75, 1.25)
            try:
                async with asyncio.timeout(self._config.request_timeout_s):
                    response = await self._client.post(self._url, json=body)
            except (httpx.TransportError, TimeoutError) as error:
                cause, only_this = f"{type(error).__name__} {error}".strip(), False
                continue
            if response.is_success:
                self._answered += 1
                return response
            cause = f"status {response.status_code}: {self._excerpt(response)}"
            if response.status_code < 500 and response.status_code not in (408, 409, 429):
                raise self._refusal(response, cause)
            if (asked := response.headers.get("retry-after", "")).isdigit():
                wait_s = min(60, int(asked))
            # A server that fails on one request while it answers others is not down.
            answered = self._answered if answered is None else answered
            only_this = response.status_code == 500 and self._answered > answered
        raise (InfrastructureError if only_this else Outage)(f"{self._name} gave no answer ({cause})")

    def _refusal(self, response: httpx.Response, cause: str) -> Exception:
        if response.status_code == 413 or _TOO_LONG.search(response.text):
            return ContextOverflow(cause)
        if self._answered and response.status_code == 400:  # Other requests were fine, so it is this one's text.
            return ValueError(f"{self._name} refused the request with {cause}")
        return UserError(f"{self._name} refused the request with {cause}. Check its url, model and api_key")

    def _excerpt(self, response: httpx.Response) -> str:
        text = response.text.replace(self._key, "<secret>") if self._key else response.text
        return " ".join(text.split())[:200]

    async def _take_turn(self) -> None:
        if per_minute := self._config.requests_per_minute:
            start = max(self._next_start, time.monotonic())
            self._next_start = start + 60 / per_minute
            await asyncio.sleep(start - time.monotonic())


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
