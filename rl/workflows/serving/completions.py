"""Answering users of `rl serve`, and storing what they were told."""

import asyncio
import json
import logging
import secrets
import sqlite3
import time
from dataclasses import dataclass, replace
from typing import Annotated, Any

from aiohttp import web
from pydantic import BaseModel, Field

from rl.config.rollout import RolloutConfig
from rl.config.serving import ServeConfig
from rl.core.errors import EngineLost
from rl.core.types import kept_sets_of, with_kept_sets
from rl.engine.protocol import Sampling
from rl.rollout.gateway import server, wire
from rl.rollout.gateway.messages import MessagesBody
from rl.rollout.gateway.refusal import Refusal, invalid
from rl.rollout.gateway.request import Answer, ModelRequest
from rl.rollout.gateway.responding import respond
from rl.rollout.gateway.sampling import count_tokens, sample
from rl.rollout.listener import Listener
from rl.rollout.policy import RecordingPolicy
from rl.workflows.serving.access import Access
from rl.workflows.serving.metrics import ServeMetrics
from rl.workflows.serving.servers import Servers
from rl.workflows.serving.store import Store, Stored

log = logging.getLogger(__name__)

_MODEL = "policy"
_METADATA_BYTES = 16 << 10


class _Settings(BaseModel):
    """What counts here, and not in training's gateway. All three APIs spell it alike."""

    metadata: dict[str, Any] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None


@dataclass
class Completions:
    """The routes that a chat key opens."""

    config: ServeConfig
    rollout: RolloutConfig
    access: Access
    store: Store
    servers: Servers
    metrics: ServeMetrics

    async def models(self, http: web.Request) -> web.Response:
        return server.models(_MODEL)

    async def count(self, http: web.Request) -> web.Response:
        body = await server.body_of(http, MessagesBody)
        policy = self.servers.policy(Sampling.for_training(self.rollout))
        return web.json_response({"input_tokens": count_tokens(policy, body.request())})

    async def answer(self, kind: type[wire.Body], http: web.Request) -> web.StreamResponse:
        began, serial = time.monotonic(), secrets.token_hex(16)
        body, settings = await server.body_of(http, kind), await server.body_of(http, _Settings)
        writer, request = body.writer(serial), body.request()
        if request.replies > 1:
            raise invalid("n: feedback is for a reply's id, so send a request for each.")
        if len(json.dumps(settings.metadata)) > _METADATA_BYTES:
            raise Refusal(413, "metadata_too_large", f"metadata may have at most {_METADATA_BYTES:,} bytes.")
        metadata, is_vouched = settings.metadata or {}, self._vouches(http)
        request = await self._with_history(request)
        policy = self.servers.policy(self._sampling(request, settings))

        async def sample_and_store(listeners: list[Listener]) -> list[Answer]:
            """Before the last event, since a client may send feedback as soon as it has that."""
            answers = await self._sample(policy, request, listeners)
            call = with_kept_sets(self.servers.by_step(policy.calls[0]), kept_sets_of(policy.calls[0]))
            if request.store:
                name, unvouched = body.response_id(serial), bool(metadata) and not is_vouched
                shown = request.instructions, request.first_call_only
                await self._keep(Stored(name, call.versions[0], call, metadata, unvouched, *shown))
            writer.fingerprint = f"step-{call.versions[-1]}"
            self.metrics.duration.observe(time.monotonic() - began)
            return answers

        return await respond(http, request, writer, sample_and_store)

    def _vouches(self, http: web.Request) -> bool:
        """Whoever has the feedback key can set rewards anyway."""
        key = http.headers.get("X-Feedback-Key")
        if key is not None and not self.access.grants(server.digest(key.strip()), "feedback"):
            raise Refusal(401, "invalid_api_key", "X-Feedback-Key is not a feedback key.")
        return key is not None or self.config.trust_metadata

    async def _with_history(self, request: ModelRequest) -> ModelRequest:
        if not request.previous:
            return request
        previous = await self.store.find(request.previous)
        if not previous:
            raise server.unknown_previous(request.previous, "It may not have been stored, or have been erased.")
        answer = Answer.of(previous.call, previous.first_call_only)
        return request.continuing([*previous.call.messages[previous.instructions :], answer.message])

    def _sampling(self, request: ModelRequest, settings: _Settings) -> Sampling:
        """Only a reply that will never train may be sampled otherwise than the learner scores it."""
        sampling = Sampling.for_training(self.rollout)
        if request.store:
            return sampling
        if settings.temperature is not None:
            sampling = replace(sampling, temperature=settings.temperature if settings.temperature >= 0.01 else 0.0)
        if settings.top_p is not None:
            # Less could round to no token at all. Nothing is recorded, so the nucleus needs no limit of its own.
            sampling = replace(sampling, top_p=max(settings.top_p, 1e-4), top_k=max(0, self.rollout.top_k))
        return sampling.untrained()

    async def _sample(self, policy: RecordingPolicy, request: ModelRequest, listeners: list[Listener]) -> list[Answer]:
        timeout_s = self.config.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                return await sample(policy, request, listeners)
        except TimeoutError as error:
            raise Refusal(504, "timeout", f"The reply was not complete within {timeout_s:g} s.") from error
        except EngineLost as error:  # Not a status that clients retry, since the request may be the cause.
            raise Refusal(422, "engine_lost", "Two engines failed while they had this request.") from error

    async def _keep(self, reply: Stored) -> None:
        try:
            await self.store.add(reply)
        except sqlite3.Error:  # A full disk must not cost users their replies.
            log.exception("A reply could not be stored")
            self.metrics.unstored.inc()
