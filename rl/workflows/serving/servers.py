"""The engines that answer users. They get weights from the promoted folder, and never from the learner."""

import asyncio
import dataclasses
import functools
import itertools
import logging
import secrets
import time
from typing import Any

import torch

from rl.core.concurrency import in_thread
from rl.core.types import Call
from rl.engine.failover import FailoverClient, Route
from rl.engine.protocol import Sampling
from rl.learner.storage import saved_policy
from rl.models.rendering import Renderer
from rl.models.towers import decoder_config
from rl.orchestrator.background import BackgroundTasks
from rl.orchestrator.engine_pool import EnginePool
from rl.orchestrator.runtime.actor import EngineHandle
from rl.orchestrator.supervisor import Supervisor
from rl.rollout.policy import RecordingPolicy
from rl.runs.storage.checkpoints import Checkpoint
from rl.trainer.actors import engine_spec
from rl.trainer.trainer import Trainer
from rl.weights.manifest import WeightManifest
from rl.weights.naming import layout_of, skeleton, trained_parameters
from rl.weights.publisher import Publisher
from rl.weights.stored import stored_buffers

log = logging.getLogger(__name__)


class Servers:
    """They have a supervisor of their own, so that no failure of learning reaches them."""

    def __init__(self, trainer: Trainer, host: str) -> None:
        prepared, runtime = trainer.prepared, trainer.actors.supervisor.runtime
        self.background, self._event_log = BackgroundTasks(), trainer.event_log
        self._supervisor = Supervisor(runtime, prepared.recipe.supervision, self.background, self.report)
        self._supervisor.unit = "minutes"
        spec = dataclasses.replace(
            engine_spec(prepared, trainer.placement), gpu_share=None, sleeps=False, records_routes=False
        )
        self.engines = EnginePool(
            self._supervisor, spec, prepared.recipe.rollout, prepared.recipe.guard, trainer.actors.probe, "server"
        )
        self._pool, self._max_seq_len = FailoverClient(), prepared.max_seq_len
        self.engines.on_membership = self._connect
        self._renderer = Renderer(prepared.model, prepared.recipe.rollout)
        model = skeleton(decoder_config(prepared.model), spec.lora)
        self._layout, self._trained = layout_of(model, getattr(torch, spec.dtype)), list(trained_parameters(model))
        self._buffers = functools.partial(stored_buffers, prepared.model, model)
        self._publisher = Publisher(host, runtime.secret)
        self._steps: list[int] = []
        """The step behind each of these engines' versions, which only ever rise."""
        self.background.spawn(self._count_minutes())

    def report(self, kind: str, text: str, **details: Any) -> None:
        try:
            self._event_log(kind, text, **details)
        except OSError:  # A full disk must not cost users their replies.
            log.exception("This event could not be recorded: %s", text)

    def _connect(self) -> None:
        self._pool.connect({name: EngineHandle(actor) for name, actor in self.engines.in_service.items()})

    async def _count_minutes(self) -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(10)
            self._supervisor.furthest_step = int(time.monotonic() - began) // 60

    async def serve(self, weights: Checkpoint, probe: list[float] | None) -> None:
        """Returns once every engine has them. Replies that are under way go on, with the new weights."""
        slots = list(self._layout.slots)
        part = await in_thread(
            lambda: self._publisher.publish(
                slots, itertools.chain(saved_policy(weights.learner, self._trained), self._buffers())
            )
        )
        self._steps.append(weights.step)
        await self.engines.sync_weights(WeightManifest(len(self._steps) - 1, self._layout, (part,)), None, probe, True)
        await self.engines.settled()
        self.engines.take_reports()

    def policy(self, sampling: Sampling) -> RecordingPolicy:
        generate = functools.partial(self._pool.generate, route=Route(max_losses=2))
        return RecordingPolicy(self._renderer, generate, sampling, self._max_seq_len, secrets.randbits(63))

    def by_step(self, call: Call) -> Call:
        """The call, with each token's version named by its step."""
        return dataclasses.replace(call, versions=[self._steps[version] for version in call.versions])

    async def close(self) -> None:
        await self.background.close()
        self._publisher.close()
