"""Many concurrent generations over few calls to an engine."""

import asyncio
import dataclasses
import itertools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from rl.core.errors import EngineLost, InfrastructureError, describe
from rl.core.forms import UnsupportedForm
from rl.core.kept_sets import KeptSets
from rl.engine.protocol import EngineSpec, Output, Request, Sampling
from rl.engine.routes import joined

_MAX_REQUESTS = 8192
_POLL_S = 1.0
_CLOSED = "the engine was taken out of service"

OnTokens = Callable[[list[int]], None]
"""Gets all of a reply's ids so far, whenever more have come."""


class EngineLink(Protocol):
    """An `Engine` in this process or another. Calls have deadlines."""

    async def submit(self, client: str, requests: list[Request]) -> None: ...
    async def collect(self, client: str, wait_s: float) -> list[Output]: ...
    async def cancel(self, requests: list[str]) -> None: ...


@dataclass
class _Pending:
    """A request's output so far, and the future that its caller awaits."""

    output: Output
    done: asyncio.Future[None]
    on_tokens: OnTokens | None
    routes: list[np.ndarray] = field(default_factory=list)
    """Joined only at the end, since a long reply arrives in hundreds of pieces."""


class EngineClient:
    """Gathers its callers' requests into few calls to one engine, and hands each its output."""

    def __init__(self, link: EngineLink, owner: str = "") -> None:
        self._link = link
        self._name = owner + uuid.uuid4().hex[:12]
        self._closed = False
        self._serial = itertools.count()
        self._slots = asyncio.Semaphore(_MAX_REQUESTS)
        self._pending: dict[str, _Pending] = {}
        self._unsent: list[Request] = []
        self._cancelled: list[str] = []
        self._sender: asyncio.Task[None] | None = None
        self._collector: asyncio.Task[None] | None = None

    async def generate(
        self, context: list[int], sampling: Sampling, seed: int, routes_from: int = 0, on_tokens: OnTokens | None = None
    ) -> Output:
        return await self.extend(Output(""), Request("", context, sampling, seed, routes_from=routes_from), on_tokens)

    async def extend(self, output: Output, request: Request, on_tokens: OnTokens | None = None) -> Output:
        """Adds the request's tokens to `output` as they come, so they are kept if this raises `EngineLost`."""
        async with self._slots:
            if self._closed:
                raise EngineLost(_CLOSED)
            name = f"{self._name}-{next(self._serial)}"
            pending = self._pending[name] = _Pending(output, asyncio.get_running_loop().create_future(), on_tokens)
            self._unsent.append(dataclasses.replace(request, id=name, streams=on_tokens is not None))
            self._wake()
            try:
                await pending.done
            except asyncio.CancelledError:
                self._cancelled.append(name)
                self._wake()
                raise
            finally:
                del self._pending[name]
                if pending.routes:
                    output.routes = joined([output.routes, *pending.routes])
            return pending.output

    def close(self) -> None:
        self._closed = True
        for task in filter(None, (self._sender, self._collector)):
            task.cancel()
        self._fail_all(EngineLost(_CLOSED))

    def _wake(self) -> None:
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())
        if self._collector is None or self._collector.done():
            self._collector = asyncio.create_task(self._collect())

    async def _send(self) -> None:
        """Starts after the tasks that are already runnable, so a group's requests travel together."""
        try:
            while self._unsent or self._cancelled:
                requests, cancelled, self._unsent, self._cancelled = self._unsent, self._cancelled, [], []
                if requests:
                    await self._link.submit(self._name, requests)
                if cancelled:
                    await self._link.cancel(cancelled)
        except Exception as error:
            self._fail_all(error)

    async def _collect(self) -> None:
        try:
            while any(not pending.done.done() for pending in self._pending.values()):
                for output in await self._link.collect(self._name, _POLL_S):
                    self._deliver(output)
        except Exception as error:
            self._fail_all(error)

    def _deliver(self, news: Output) -> None:
        pending = self._pending.get(news.id)
        if pending is None or pending.done.done():
            return  # Cancelled while its tokens were on the way.
        pending.output.ids += news.ids
        pending.output.logprobs += news.logprobs
        pending.output.versions += news.versions
        pending.output.finish_reason = news.finish_reason
        if news.routes is not None:
            pending.routes.append(news.routes)
        if news.kept:
            pending.output.kept = pending.output.kept or KeptSets()
            pending.output.kept.extend(news.kept)
        if news.ids and pending.on_tokens:
            pending.on_tokens(pending.output.ids)
        if news.error:
            pending.done.set_exception(InfrastructureError(f"the engine refused a request: {news.error}"))
        elif news.grammar_fault:
            pending.done.set_exception(UnsupportedForm(news.grammar_fault))
        elif news.behind:
            pending.done.set_exception(EngineLost("the engine does not have the request's version yet"))
        elif news.finish_reason:
            pending.done.set_result(None)

    def _fail_all(self, error: Exception) -> None:
        self._unsent, self._cancelled = [], []
        for pending in self._pending.values():
            if not pending.done.done():
                pending.done.set_exception(EngineLost(describe(error)))


class LocalEngine:
    """An engine in this process, for commands that need no Ray."""

    def __init__(self, spec: EngineSpec) -> None:
        from rl.engine.engine import Engine

        self._engine = Engine(spec, bytes(32))

    async def submit(self, client: str, requests: list[Request]) -> None:
        self._engine.submit(client, requests)

    async def collect(self, client: str, wait_s: float) -> list[Output]:
        return await asyncio.to_thread(self._engine.collect, client, wait_s)

    async def cancel(self, requests: list[str]) -> None:
        self._engine.cancel(requests)

    def close(self) -> None:
        self._engine.close()
