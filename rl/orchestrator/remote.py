"""Calling an actor: with a deadline, and with errors that name the actor and its log."""

import asyncio
import gc
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ray

from rl.core.errors import EngineLost, RunError, Superseded, UserError, describe
from rl.engine.protocol import Output, Request

T = TypeVar("T")

_ENGINE_CALL_S = 120


class ActorLost(RunError):
    """An actor died, or did not answer in time."""


@dataclass(frozen=True)
class Remote:
    name: str
    handle: Any
    log: Path

    async def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                return await getattr(self.handle, method).remote(*arguments)
        except ray.exceptions.RayTaskError as error:
            cause = error.cause
            if isinstance(cause, UserError | Superseded | EngineLost):
                raise cause from error
            message = describe(cause) if isinstance(cause, RunError) else f"{type(cause).__name__}: {cause}"
            raise RunError(f"{self.name} failed: {message}\nIts log is {self.log}") from error
        except ray.exceptions.RayError as error:
            detail = str(error).strip().splitlines()[-1][:300]
            raise ActorLost(f"{self.name} died: {detail}\nIts log is {self.log}") from error
        except TimeoutError as error:
            raise ActorLost(f"{self.name} gave no answer for {timeout_s:g} s.\nIts log is {self.log}") from error


@dataclass(frozen=True)
class RemoteEngine:
    remote: Remote

    async def submit(self, client: str, requests: list[Request]) -> None:
        await self.remote.call("submit", client, requests, timeout_s=_ENGINE_CALL_S)

    async def collect(self, client: str, wait_s: float) -> list[Output]:
        return await self.remote.call("collect", client, wait_s, timeout_s=_ENGINE_CALL_S)

    async def cancel(self, requests: list[str]) -> None:
        await self.remote.call("cancel", requests, timeout_s=_ENGINE_CALL_S)


def settle_heap() -> None:
    """For a process that has started up. Otherwise the collector keeps walking the libraries' million objects."""
    gc.freeze()
    gc.set_threshold(20_000)


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest, which may be waiting for it."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
