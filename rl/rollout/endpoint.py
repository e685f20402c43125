"""A model behind an OpenAI-compatible endpoint, with retries and a rate limit."""

import asyncio
import copy
import logging
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import httpx

from rl.config.recipe import FrozenConfig
from rl.core.errors import ContextOverflow, InfrastructureError, Outage, UserError
from rl.core.types import Call, Message, Reply
from rl.engine.protocol import Sampling
from rl.rollout.endpoint_refusals import Refusal
from rl.rollout.endpoint_replies import Withheld, read_completion

log = logging.getLogger(__name__)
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
            if Refusal.read(response.status_code, (await response.aread()).decode(errors="replace")).is_lasting:
                response.headers["x-should-retry"] = "false"  # The SDK obeys this.
        return response


class Endpoint:
    """A chat completions URL. The OpenAI SDK makes the requests, retries them and waits as long as it is asked to."""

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
        self._unsupported: set[str] = set()
        """Parameters that the model has refused. Its name would not tell, since a deployment may have any name."""

    async def reply(self, messages: list[Message], tools: list[dict[str, Any]] | None, sampling: Sampling) -> Reply:
        async with self._slots:
            response, room = await self._complete(messages, tools, sampling)
        try:
            reply = read_completion(response, tools, sampling.stop if "stop" in self._unsupported else ())
        except Withheld as error:
            raise ValueError(f"{self._name} sent no reply: its content filter withheld it") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InfrastructureError(f"{self._name} sent no chat completion: {self._excerpt(response)}") from error
        if room and reply.truncated:
            raise ContextOverflow(f"the context leaves {room} tokens at {self._name}, and the reply needs more")
        return reply

    async def _complete(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, sampling: Sampling
    ) -> tuple[str, int | None]:
        """The response, and the room for the reply if the context left less than was asked for.

        A request is sent again only with one parameter fewer or, once, with a lower limit, so this ends.
        """
        import openai

        room = None
        while True:
            body = self._body(messages, tools, sampling, room)
            _answered_at_failures.set([])
            # The SDK's errors are not chained, because they quote the server, which may quote the key.
            try:
                return await self._client.post(str(self._url), body=body, cast_to=str), room
            except openai.APIConnectionError as error:
                cause = f"{type(error.__cause__).__name__} {error.__cause__}".strip()
                raise Outage(f"{self._name} gave no answer ({cause})") from None
            except openai.APIStatusError as error:
                refusal = Refusal.read(error.status_code, error.response.text)
            if refusal.unsupported in body.keys() - self._config.extra_body.keys():
                self._do_without(str(refusal.unsupported))
            elif refusal.room and not room:
                room = refusal.room
            else:
                raise self._failure(refusal)

    def _body(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, sampling: Sampling, room: int | None
    ) -> dict[str, Any]:
        extra = self._config.extra_body
        # Many servers know only the older name, and some ignore the newer one, so that is not tried first.
        is_newer = "max_tokens" in self._unsupported or extra.get("max_completion_tokens")
        limit = "max_completion_tokens" if is_newer else "max_tokens"
        optional = {"tools": tools, "stop": list(sampling.stop), "top_p": sampling.top_p % 1, "top_k": sampling.top_k}
        body = {
            "model": self._config.model,
            "messages": messages,
            "temperature": sampling.temperature,
            limit: sampling.max_new_tokens,
            **{key: value for key, value in optional.items() if value},
        }
        body = {key: value for key, value in body.items() if key not in self._unsupported} | extra
        if room:
            body[limit] = room
        return {key: value for key, value in body.items() if value is not None}

    def _do_without(self, parameter: str) -> None:
        if parameter in ("temperature", "top_p") and parameter not in self._unsupported:
            log.warning("%s refuses `%s`, so it samples with its own default", self._config.model, parameter)
        self._unsupported.add(parameter)

    def _failure(self, refusal: Refusal) -> Exception:
        status = refusal.status
        cause = f"status {status}: {self._excerpt(refusal.text)}"
        refused = f"{self._name} refused the request with {cause}"
        if refusal.is_unpaid:
            return UserError(f"{refused}. Its quota or credit is used up: check the account's billing")
        if refusal.is_overflow:
            return ContextOverflow(cause)
        if status >= 500 or status in (408, 409, 429):
            # A server that fails on one request while it answers others is not down.
            only_this = status == 500 and self._sender.answered > _answered_at_failures.get()[0]
            return (InfrastructureError if only_this else Outage)(f"{self._name} gave no answer ({cause})")
        if refusal.setting in ("max_tokens", "max_completion_tokens") and not refusal.unsupported:
            return UserError(f"{refused}. Lower its max_new_tokens")
        if refusal.setting:
            return UserError(f"{refused}. Change or remove its {refusal.setting}")
        if self._sender.answered and status == 400:  # Other requests were fine, so it is this one's text.
            return ValueError(refused)
        return UserError(f"{refused}. Check its url, model and api_key")

    def _excerpt(self, text: str) -> str:
        shown = text.replace(self._key, "<secret>") if self._key else text
        return " ".join(shown.split())[:200]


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
