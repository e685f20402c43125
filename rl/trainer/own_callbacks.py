"""Calling the recipe's `callbacks`, which may be slow, may fail, and may stop the run."""

import asyncio
import copy
from collections.abc import Mapping
from typing import Any, Literal, get_args

from rl.config.recipe import CallbackConfig
from rl.core.concurrency import own_thread
from rl.core.errors import StopTraining, UserError, describe
from rl.runs.monitoring.callback import Callback

Event = Literal["restore", "step", "evaluation", "checkpoint", "close"]


def require_callbacks(configs: Mapping[str, CallbackConfig]) -> None:
    for name, config in configs.items():
        kind = config.plugin.load()
        if not (isinstance(kind, type) and issubclass(kind, Callback)):
            raise UserError(f"callbacks.{name}: {config.use} is not a callback.\nName a subclass of rl.Callback.")
        if all(getattr(kind, event) is getattr(Callback, event) for event in get_args(Event)):
            raise UserError(
                f"callbacks.{name}: {config.use} would never be called.\nDefine one of: {', '.join(get_args(Event))}."
            )


class OwnCallbacks:
    """One call runs at a time, in a thread, so that the driver goes on supervising and dispatching meanwhile."""

    def __init__(self, configs: Mapping[str, CallbackConfig], serves: bool = False) -> None:
        self._configs, self._serves = configs, serves
        self._callbacks = {name: config.plugin.build() for name, config in configs.items()}
        self._turn = asyncio.Lock()
        self.stop_reason: str | None = None
        """Set once a callback has asked for the run to end."""

    async def tell(self, event: Event, *details: Any) -> None:
        async with self._turn:
            if event == "restore":  # What made it stop may have been rolled back.
                self.stop_reason = None
            for name in self._callbacks:
                await self._call(name, event, copy.deepcopy(details))

    async def _call(self, name: str, event: str, details: tuple[Any, ...]) -> None:
        method, timeout_s = getattr(self._callbacks[name], event), self._configs[name].timeout_s
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                await own_thread(lambda: method(*details))
        except StopTraining as stop:
            reason = f"The callback {name} ended the run: {stop}".removesuffix(": ")
            if self._serves:  # A server does not finish. After an error it stops learning, and goes on serving.
                raise UserError(f"{reason}\nStart the server again to go on learning.") from stop
            self.stop_reason = self.stop_reason or reason
        except Exception as error:
            if deadline.expired():
                raise UserError(
                    f"callbacks.{name}: {event} did not return within {timeout_s:g} s.\n"
                    f"Make it faster, or raise callbacks.{name}.timeout_s. The same command resumes."
                ) from error
            raise UserError(
                f"callbacks.{name}: {event} failed: {describe(error)}\nCorrect it. The same command resumes."
            ) from error
