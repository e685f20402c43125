"""The routes of `rl serve`."""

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
from rl.core.concurrency import to_the_end
from rl.core.errors import EngineLost, UserError
from rl.core.types import kept_sets_of, with_kept_sets
from rl.engine.protocol import Sampling
from rl.rollout.gateway import server
from rl.rollout.gateway.chat_completions import ChatRequest, Refusal
from rl.workflows.serving.access import Access
from rl.workflows.serving.metrics import ServeMetrics
from rl.workflows.serving.releases import Releases
from rl.workflows.serving.servers import Servers
from rl.workflows.serving.store import Store, Stored
from rl.workflows.serving.verdict import means

log = logging.getLogger(__name__)

_MODEL = "policy"
_LARGEST_REWARD = 1e6
_METADATA_BYTES = 16 << 10
_UNKNOWN = "No reply with this id is stored. It may have asked not to be, or have passed the limits of retention."


class _Chat(ChatRequest):
    store: bool | None = None
    metadata: dict[str, Any] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None


class _Feedback(BaseModel, extra="forbid"):
    id: str
    reward: Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-_LARGEST_REWARD, le=_LARGEST_REWARD)]


class _Rollback(BaseModel, extra="forbid"):
    to: int | None = None


@dataclass
class Frontend:
    """The server's HTTP routes."""

    config: ServeConfig
    rollout: RolloutConfig
    access: Access
    store: Store
    servers: Servers
    releases: Releases
    metrics: ServeMetrics
    learning_error: str | None = None

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/v1/models", self._needing("chat", self._models)),
            web.post("/v1/chat/completions", self._needing("chat", self._chat)),
            web.post("/v1/feedback", self._needing("feedback", self._feedback)),
            web.get("/v1/feedback/{id}", self._needing("feedback", self._feedback_status)),
            web.get("/v1/admin/status", self._needing("admin", self._status)),
            web.post("/v1/admin/rollback", self._needing("admin", self._roll_back)),
        ]

    def _needing(self, right: str, handler: server.Handler) -> server.Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            status = 500
            try:
                with self.access.admit(server.key_of(request), right):
                    response = await handler(request)
                status = response.status
                return response
            except (Refusal, web.HTTPException) as error:
                status = error.status
                raise
            except asyncio.CancelledError:
                status = 499  # The client went away.
                raise
            except sqlite3.Error as error:
                log.exception("The store failed")
                status = 503
                raise Refusal(503, "store_failed", f"Nothing was stored: {error}. Send it again.", 10) from error
            finally:
                self.metrics.requests.labels(right, status).inc()

        return guarded

    def _require_ready(self) -> None:
        if self.releases.serving is None:
            raise Refusal(503, "starting", "The model is still being loaded.", 5)

    async def _health(self, request: web.Request) -> web.Response:
        self._require_ready()
        if not self.servers.engines.in_service:
            raise Refusal(503, "restarting", "An engine is being replaced. Requests wait for it.", 5)
        return web.json_response({"status": "ok"})

    async def _models(self, request: web.Request) -> web.Response:
        self._require_ready()
        return server.models(_MODEL)

    async def _chat(self, request: web.Request) -> web.Response:
        began = time.monotonic()
        chat: _Chat = await server.body_of(request, _Chat)
        self._require_ready()
        if (chat.n or 1) > 1:
            raise Refusal(400, "invalid_request", "n: feedback is for a reply's id, so send a request for each.")
        if len(json.dumps(chat.metadata)) > _METADATA_BYTES:
            raise Refusal(413, "metadata_too_large", f"metadata may have at most {_METADATA_BYTES:,} bytes.")
        policy, timeout_s = self.servers.policy(self._sampling(chat)), self.config.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                replies = await server.sample(policy, chat)
        except TimeoutError as error:
            raise Refusal(504, "timeout", f"The reply was not complete within {timeout_s:g} s.") from error
        except EngineLost as error:  # Not a status that clients retry, since the request may be the cause.
            raise Refusal(422, "engine_lost", "Two engines failed while they had this request.") from error
        call, name = self.servers.by_step(policy.calls[0]), f"chatcmpl-{secrets.token_hex(16)}"
        if chat.store is not False:
            call = with_kept_sets(call, kept_sets_of(policy.calls[0]))
            try:
                await self.store.add(Stored(name, call.versions[0], call, chat.metadata or {}))
            except sqlite3.Error:  # A full disk must not cost users their replies.
                log.exception("A reply could not be stored")
                self.metrics.unstored.inc()
        self.metrics.duration.observe(time.monotonic() - began)
        return server.respond(name, chat, replies, system_fingerprint=f"step-{call.versions[-1]}")

    def _sampling(self, chat: _Chat) -> Sampling:
        """Only a reply that will never train may be sampled otherwise than the learner scores it."""
        sampling = Sampling.for_training(self.rollout)
        if chat.store is not False:
            return sampling
        if chat.temperature is not None:
            sampling = replace(sampling, temperature=chat.temperature if chat.temperature >= 0.01 else 0.0)
        if chat.top_p is not None:
            # Less could round to no token at all. Nothing is recorded, so the nucleus needs no limit of its own.
            sampling = replace(sampling, top_p=max(chat.top_p, 1e-4), top_k=max(0, self.rollout.top_k))
        return sampling.untrained()

    async def _feedback(self, request: web.Request) -> web.Response:
        feedback: _Feedback = await server.body_of(request, _Feedback)
        match outcome := await self.store.rate(feedback.id, feedback.reward):
            case "unknown":
                raise Refusal(404, "unknown_reply", _UNKNOWN)
            case "differs":
                raise Refusal(409, "feedback_differs", "This reply already has another reward, which stands.")
            case "full":
                raise Refusal(429, "backlog_full", "Too much feedback is waiting for the learner. Send it later.", 60)
        return web.json_response({"id": feedback.id, "reward": feedback.reward, "repeated": outcome == "repeated"})

    async def _feedback_status(self, request: web.Request) -> web.Response:
        if not (status := await self.store.status(request.match_info["id"])):
            raise Refusal(404, "unknown_reply", _UNKNOWN)
        return web.json_response(status)

    async def _status(self, request: web.Request) -> web.Response:
        versions = [{"step": step, "scores": means(v.scores)} for step, v in self.releases.lineage.versions.items()]
        replies = {state: count for state, count in dict(self.store.counts).items() if count}
        status = {"step": self.releases.serving, "versions": versions, "replies": replies}
        return web.json_response(status | {"learning_error": self.learning_error})

    async def _roll_back(self, request: web.Request) -> web.Response:
        wanted: _Rollback = await server.body_of(request, _Rollback) if request.body_exists else _Rollback()
        self._require_ready()
        try:  # It goes on if the client leaves.
            return web.json_response(
                {"step": await to_the_end(asyncio.ensure_future(self.releases.roll_back(wanted.to)))}
            )
        except UserError as error:
            raise Refusal(409, "no_such_version", str(error)) from error
