"""Calling an actor: with a deadline, and with errors that name the actor and its log."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ray

from rl.core.concurrency import own_thread, to_the_end
from rl.core.errors import EngineLost, NoWeights, RunError, Superseded, UserError, describe
from rl.engine.protocol import Output, Request

T = TypeVar("T")

log = logging.getLogger(__name__)

_ENGINE_CALL_S = 120
_WIND_UP_S = 3600


class ActorLost(RunError):
    """An actor died, or did not answer in time."""


class ActorSilent(ActorLost):
    pass


def _cause_of_death(error: Exception) -> str:
    """Ray's own account is a page long, and is in the driver's log."""
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "NODE_OUT_OF_MEMORY" in str(error):
        return "its node ran out of memory"
    if "SYSTEM_ERROR" in str(error):
        return "it crashed, or was killed, as for lack of memory"
    return str(error).strip().splitlines()[-1][:200]


@dataclass(frozen=True)
class Actor:
    name: str
    handle: Any
    log: Path

    async def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                return await getattr(self.handle, method).remote(*arguments)
        except ray.exceptions.RayTaskError as error:
            cause = error.cause
            if isinstance(cause, UserError | Superseded | EngineLost | NoWeights):
                raise cause from error
            message = describe(cause) if isinstance(cause, RunError) else f"{type(cause).__name__}: {cause}"
            raise RunError(f"{self.name} failed: {message}\nIts log is {self.log}") from error
        except ray.exceptions.RayError as error:
            raise ActorLost(f"{self.name} died: {_cause_of_death(error)}\nIts log is {self.log}") from error
        except TimeoutError as error:
            raise ActorSilent(f"{self.name} gave no answer for {timeout_s:g} s.\nIts log is {self.log}") from error

    async def require_alive(self, stuck_s: float) -> Any:
        try:
            return await self.call("check", stuck_s, timeout_s=stuck_s / 2)
        except ActorSilent:  # It may have been this process that was held up.
            try:
                return await self.call("check", stuck_s, timeout_s=stuck_s / 2)
            except ActorSilent as error:
                raise ActorSilent(
                    f"{self.name} gave no sign of life for {stuck_s:g} s (supervision.stuck_s).\nIts log is {self.log}"
                ) from error


@dataclass(frozen=True)
class EngineHandle:
    actor: Actor

    async def submit(self, client: str, requests: list[Request]) -> None:
        await self.actor.call("submit", client, requests, timeout_s=_ENGINE_CALL_S)

    async def collect(self, client: str, wait_s: float) -> list[Output]:
        return await self.actor.call("collect", client, wait_s, timeout_s=_ENGINE_CALL_S)

    async def cancel(self, requests: list[str]) -> None:
        await self.actor.call("cancel", requests, timeout_s=_ENGINE_CALL_S)


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest, which may be waiting for it."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def first(work: Awaitable[T], *others: Awaitable[Any]) -> T:
    """The outcome of whichever ends first. The rest are cancelled, and have wound up when this returns."""
    tasks = [asyncio.ensure_future(call) for call in (work, *others)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(tasks)


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    ending = list(tasks)
    for task in ending:
        task.cancel()
    async with asyncio.timeout(_WIND_UP_S):
        for outcome in await asyncio.gather(*ending, return_exceptions=True):
            if isinstance(outcome, Exception):
                log.debug("A task had already failed", exc_info=outcome)


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """A thread cannot be cancelled, so a cancellation waits for it, and no file is written behind anyone's back."""
    return await to_the_end(own_thread(lambda: work(*arguments)))
