"""The routes of `rl serve`."""

import asyncio
import logging
import sqlite3
from dataclasses import dataclass
from typing import Annotated, Any

from aiohttp import web
from pydantic import BaseModel, Field

from rl.core.concurrency import to_the_end
from rl.core.errors import UserError
from rl.rollout.gateway import server
from rl.rollout.gateway.refusal import Refusal
from rl.workflows.serving.access import Access
from rl.workflows.serving.completions import Completions
from rl.workflows.serving.metrics import ServeMetrics
from rl.workflows.serving.releases import Releases
from rl.workflows.serving.servers import Servers
from rl.workflows.serving.store import Store
from rl.workflows.serving.verdict import means

log = logging.getLogger(__name__)

_LARGEST_REWARD = 1e6
_UNKNOWN = "No reply with this id is stored. It may have asked not to be, or have passed the limits of retention."


class _Feedback(BaseModel, extra="forbid"):
    id: str
    reward: Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-_LARGEST_REWARD, le=_LARGEST_REWARD)]


class _Rollback(BaseModel, extra="forbid"):
    to: int | None = None


@dataclass
class Frontend:
    """The server's HTTP routes."""

    completions: Completions
    access: Access
    store: Store
    servers: Servers
    releases: Releases
    metrics: ServeMetrics
    learning_error: str | None = None

    def routes(self) -> list[web.RouteDef]:
        of_model = server.model_routes(self.completions.answer, self.completions.count, self.completions.models)
        return [
            web.get("/health", self._health),
            *(web.route(route.method, route.path, self._for_users(route.handler)) for route in of_model),
            web.post("/v1/feedback", self._needing("feedback", self._feedback)),
            web.get("/v1/feedback/{id}", self._needing("feedback", self._feedback_status)),
            web.get("/v1/admin/status", self._needing("admin", self._status)),
            web.post("/v1/admin/rollback", self._needing("admin", self._roll_back)),
        ]

    def _for_users(self, handler: Any) -> server.Handler:
        async def when_ready(request: web.Request) -> web.StreamResponse:
            self._require_ready()
            return await handler(request)

        return self._needing("chat", when_ready)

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
