"""Calling an actor: with a deadline, and with errors that name the actor and its log."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from rl.core.errors import EngineLost, NoWeights, RunError, Superseded, UserError, describe
from rl.engine.protocol import Output, Request

START_TIMEOUT_S = 3600.0
_ENGINE_CALL_S = 120


class ActorLost(RunError):
    """An actor died, or did not answer in time."""


class ActorSilent(ActorLost):
    """It did not answer in time, and may still be alive."""


class ObjectLost(RunError):
    """An argument of the call was lost with the node that stored it. The actor is not at fault."""


class JournalFault(Exception):
    """The disk refused to read or write the journal of calls. The writer is not at fault, and the run can go on."""


@dataclass(frozen=True)
class Setup:
    """What an actor is started with. A runtime that gives it a process of its own overrides the methods."""

    log: Path
    secret: bytes = field(repr=False)
    in_callers_process = True

    def prepare_process(self) -> str:
        """Returns the address at which other actors reach this one."""
        return "127.0.0.1"

    def has_spare_memory(self) -> bool:
        """Whether a third of the node's is free."""
        memory = psutil.virtual_memory()
        return memory.available > memory.total / 3


class Actor:
    """A handle on one of `orchestrator.actors`, which can itself be passed to another actor."""

    name: str
    log: Path

    async def _invoke(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Raises what `_failed` or `_died` gives. A caller that is cancelled leaves the call running."""
        raise NotImplementedError

    async def _invoke_storing(self, method: str, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        """Without an object store, a value is its own handle."""
        return await self._invoke(method, arguments)

    def _failed(self, error: BaseException) -> BaseException:
        if isinstance(error, UserError | Superseded | EngineLost | NoWeights | JournalFault):  # Callers act on these.
            return error
        return RunError(f"{self.name} failed: {describe(error)}\nIts log is {self.log}")

    def _died(self, cause: str) -> ActorLost:
        return ActorLost(f"{self.name} died: {cause}\nIts log is {self.log}")

    async def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        return await self._within(timeout_s, self._invoke(method, arguments))

    async def call_storing(self, method: str, *arguments: Any, timeout_s: float) -> tuple[Any, Any]:
        """For a method that returns a pair. The first stays in the object store, and the caller gets a handle on it.

        An actor that is passed the handle gets the value. The caller owns it, so it outlives the actor that made it.
        """
        return await self._within(timeout_s, self._invoke_storing(method, arguments))

    async def _within(self, timeout_s: float, call: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                return await call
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
    """An engine's actor, as an `EngineClient` uses it."""

    actor: Actor

    async def submit(self, client: str, requests: list[Request]) -> None:
        await self.actor.call("submit", client, requests, timeout_s=_ENGINE_CALL_S)

    async def collect(self, client: str, wait_s: float) -> list[Output]:
        return await self.actor.call("collect", client, wait_s, timeout_s=_ENGINE_CALL_S)

    async def cancel(self, requests: list[str]) -> None:
        await self.actor.call("cancel", requests, timeout_s=_ENGINE_CALL_S)
