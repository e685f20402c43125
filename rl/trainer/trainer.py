"""Putting a stage's actors, logs and callbacks together, and running the loop on them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from rl.config.recipe import Recipe
from rl.core.heap import settle_heap
from rl.core.types import derive_seed
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.placement import Placement
from rl.runs.analysis.incidents import IncidentDetector
from rl.runs.analysis.monitors import Monitors
from rl.runs.folder import RunFolder, Versions
from rl.runs.monitoring.callback import Callback
from rl.runs.monitoring.display import Display
from rl.runs.monitoring.prometheus import Exporter
from rl.runs.storage.checkpoints import Checkpoint
from rl.trainer.actors import RunActors, reserved_actors
from rl.trainer.batches import BatchSource
from rl.trainer.callbacks import follow_sampling, monitored
from rl.trainer.episode_files import EpisodeFiles
from rl.trainer.event_log import EventLog
from rl.trainer.guards import Guards
from rl.trainer.loop import Evaluator, Loop, LoopConfig
from rl.trainer.own_callbacks import OwnCallbacks
from rl.trainer.prepared import Prepared
from rl.trainer.recovery import Recovery
from rl.trainer.scaling import follow_requests
from rl.trainer.signals import stop_on_signals


@dataclass
class Trainer:
    """All that the loop needs but its source of batches."""

    prepared: Prepared
    placement: Placement
    run: RunFolder
    actors: RunActors
    versions: Versions
    event_log: EventLog
    exporter: Exporter
    callbacks: list[Callback]
    own_callbacks: OwnCallbacks
    display: Display
    stop: asyncio.Event

    async def train(self, source: BatchSource, evaluators: list[Evaluator], checkpoint: Checkpoint | None) -> None:
        loop = self.loop(source, evaluators)
        loop.evaluates_aside = self._can_evaluate_aside()
        recovery = await self.start(loop, checkpoint)
        await recovery.train()
        await self.exporter.last_scrape()

    def _can_evaluate_aside(self) -> bool:
        """Not if the learner takes part, or needs the engines' GPUs, or if timing must not matter."""
        engines = self.actors.engines
        if not engines or engines.take_turns:
            return False
        return not (self.prepared.evaluates_on_learner or self.prepared.recipe.deterministic)

    def loop(self, source: BatchSource, evaluators: list[Evaluator]) -> Loop:
        prepared, recipe, actors = self.prepared, self.prepared.recipe, self.actors
        config = LoopConfig(
            steps=recipe.steps,
            seed=recipe.seed,
            lr=recipe.learner.lr,
            eval_every=recipe.eval.every,
            eval_at_start=recipe.eval.at_start,
            checkpoint=recipe.checkpoint,
            guard=recipe.guard,
            critic=prepared.critic,
            has_learner=prepared.has_learner,
        )
        return Loop(
            config,
            self.run,
            self.versions,
            source,
            actors.learner,
            actors.engines,
            evaluators,
            self.display,
            self.callbacks,
            self.stop,
            actors.supervisor,
            self.event_log,
            self._guards(),
            actors.probe,
            EpisodeFiles(self.run, recipe.episodes, actors.workers.store if actors.workers else None),
            self.own_callbacks,
            actors.workers.journal if actors.workers else None,
        )

    def _guards(self) -> Guards:
        recipe = self.prepared.recipe
        return Guards(
            recipe.guard,
            lambda: IncidentDetector(
                recipe.guard, recipe.envs, recipe.algorithm, recipe.rollout.most_staleness, recipe.steps
            ),
            lambda: Monitors(recipe.envs, recipe.steps),
            self.placement.dtype,
            recipe.deterministic,
            _gradient_scale_key(recipe),
            self.event_log,
            self.exporter,
        )

    async def start(self, loop: Loop, checkpoint: Checkpoint | None) -> Recovery:
        """Starts the actors. What comes back trains, and restarts the learner when it must."""
        actors, background = self.actors, self.actors.supervisor.background
        recovery = Recovery(loop, actors.supervisor, actors.abandon_groups)
        if actors.engines and actors.workers:
            background.spawn(follow_sampling(self.exporter, actors.engines, actors.workers, loop.source))
        await loop.wait(actors.start(lambda: recovery.start(checkpoint), self.display))
        settle_heap()
        if actors.engines:
            background.spawn(follow_requests(self.run, actors.engines, self.event_log))
        return recovery


def _gradient_scale_key(recipe: Recipe) -> int:
    """Changes with any key that could change how large the gradient is."""
    keys: dict[str, Any] = {
        "envs": True,
        "algorithm": True,
        "stages": True,
        "rollout": {"temperature", "top_p", "top_k", "max_new_tokens"},
    }
    return derive_seed(recipe.model_dump(mode="json", include=keys, exclude={"envs": {"__all__": {"replayable"}}}))


@asynccontextmanager
async def set_up(
    prepared: Prepared, placement: Placement, cluster: Cluster, run: RunFolder, display: Display
) -> AsyncIterator[Trainer]:
    recipe = prepared.recipe
    display.shared = bool(placement.colocation) or (placement.device == "cpu" and len(cluster.nodes) == 1)
    display.shows_gap = recipe.rollout.quantization is not None
    display.shows_bound = recipe.rollout.max_staleness == "auto"
    async with AsyncExitStack() as cleanup:
        stop = cleanup.enter_context(stop_on_signals(lambda text: display.say(text, "yellow")))
        exporter = Exporter(recipe.steps, recipe.graders)
        callbacks = cleanup.enter_context(monitored(recipe.metrics, exporter, run, cluster.host, display))
        own_callbacks = OwnCallbacks(recipe.callbacks, recipe.serves)
        cleanup.push_async_callback(own_callbacks.tell, "close")
        event_log, versions = EventLog(run, display, exporter), Versions(run)
        reserved = reserved_actors(prepared, placement, cluster, run, versions, event_log, display, stop)
        actors = await cleanup.enter_async_context(reserved)
        yield Trainer(
            prepared, placement, run, actors, versions, event_log, exporter, callbacks, own_callbacks, display, stop
        )
