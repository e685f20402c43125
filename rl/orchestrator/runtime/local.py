"""The runtime that keeps every actor in the caller's process, where `print` and `breakpoint()` work.

Environments, graders and the learner run on the caller's own thread, so a breakpoint in any of them stops them all.
Arguments and results are pickled as Ray would, so that no actor can come to depend on sharing an object.
"""

import asyncio
import inspect
import logging
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from rl.core.concurrency import own_thread
from rl.core.heap import free_unused
from rl.core.objects import Uncopied, copy_by_pickle
from rl.orchestrator import actors
from rl.orchestrator.placement import ActorSpec, Placement
from rl.orchestrator.runtime.actor import Actor, Setup

log = logging.getLogger(__name__)

# The learner sets these. Left behind, they would make other libraries think that torchrun had started the process.
_RANK_VARIABLES = ("DS_ACCELERATOR", "RANK", "WORLD_SIZE", "LOCAL_RANK", "CUBLAS_WORKSPACE_CONFIG")


class LocalActor(Actor, Uncopied):
    """The handle, and the actor itself."""

    def __init__(self, name: str, instance: actors.BaseActor, log: Path) -> None:
        self.name, self.log = name, log
        self._instance: actors.BaseActor | None = instance
        self._calls: set[asyncio.Task[Any]] = set()

    async def _invoke(self, method: str, arguments: tuple[Any, ...]) -> Any:
        if self._instance:
            call = asyncio.create_task(self._run(self._instance, method, copy_by_pickle(arguments)))
            self._calls.add(call)
            call.add_done_callback(self._ended)
            await asyncio.wait([call])
        if not self._instance:
            raise self._died("it was killed")
        error = call.exception()
        if not error:
            return copy_by_pickle(call.result())
        failure = self._failed(error)
        if failure is error:
            raise error
        raise failure from error

    async def _run(self, instance: actors.BaseActor, name: str, arguments: tuple[Any, ...]) -> Any:
        method = getattr(instance, name)
        if inspect.iscoroutinefunction(method):
            return await method(*arguments)
        if name in instance.WAITING_METHODS:
            return await own_thread(lambda: method(*arguments))
        try:
            return method(*arguments)
        except SystemExit as error:  # In a task, it would leave the loop before the actors are ended.
            raise RuntimeError(f"it exited with status {error.code}") from error

    def _ended(self, call: asyncio.Task[Any]) -> None:
        self._calls.discard(call)
        if not call.cancelled() and call.exception():  # Its caller may have gone.
            log.debug("A call to %s failed", self.name, exc_info=call.exception())

    def kill(self) -> None:
        instance, self._instance = self._instance, None
        for call in self._calls:
            call.cancel()
        if instance:
            instance.close()


def _hidden_progress_bar(make: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return make(*arguments, **options | {"disable": True})


class LocalRuntime:
    """See `Runtime`."""

    is_one_process = True

    def __init__(self, placement: Placement, logs: Path) -> None:
        self.placement = placement
        self.secret = secrets.token_bytes(32)
        self.actors: dict[str, LocalActor] = {}
        self._log = logs / "driver.log"
        self._variables = {name: os.environ.get(name) for name in _RANK_VARIABLES}
        self._random_state = torch.get_rng_state()
        self._progress_hook = transformers_logging.set_tqdm_hook(_hidden_progress_bar)
        self._was_deterministic = torch.are_deterministic_algorithms_enabled()

    async def reserve(self, warn: Callable[[str], None]) -> None:
        """There is nothing to wait for."""

    def spawn(self, spec: ActorSpec, again: bool = False) -> Actor:
        if spec.name in self.actors:
            free_unused()  # The model of the one that it replaces.
        instance = actors.CLASSES[spec.role](Setup(self._log, self.secret))
        self.actors[spec.name] = LocalActor(spec.name, instance, self._log)
        return self.actors[spec.name]

    def put(self, value: Any) -> Any:
        return value

    def is_safe(self, handle: Any) -> bool:
        return True

    def kill(self, actor: Actor) -> None:
        assert isinstance(actor, LocalActor)
        actor.kill()

    def close(self) -> None:
        """Also puts back what the actors changed in the caller's process."""
        for actor in self.actors.values():
            actor.kill()
        for name, value in self._variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        transformers_logging.set_tqdm_hook(self._progress_hook)
        torch.set_rng_state(self._random_state)
        if not self._was_deterministic and torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(False)
        free_unused()
        torch.cuda.empty_cache()
