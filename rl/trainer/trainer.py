"""Starting a run's actors, and handing them to the loop."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass

from rl.config.stage import RewardModelConfig
from rl.core.events import Report
from rl.core.heap import settle_heap
from rl.engine.protocol import EngineSpec
from rl.learner.rank import LearnerSpec
from rl.methods.common.example_source import ExampleSource
from rl.methods.distill import DistillationSource, held_out_divergence
from rl.methods.rl import RolloutSource
from rl.orchestrator.background import BackgroundTasks
from rl.orchestrator.dispatcher import Dispatcher
from rl.orchestrator.engine_pool import EnginePool
from rl.orchestrator.learner_pool import LearnerPool
from rl.orchestrator.placement import Placement
from rl.orchestrator.runtime.actor import together
from rl.orchestrator.runtime.ray.cluster import Cluster
from rl.orchestrator.runtime.ray.runtime import RayRuntime
from rl.orchestrator.supervisor import Supervisor
from rl.orchestrator.worker_pool import WorkerPool
from rl.runs.folder import RunFolder, Versions
from rl.runs.monitoring.callback import Callback
from rl.runs.monitoring.display import Display
from rl.runs.monitoring.prometheus import Exporter
from rl.runs.storage.checkpoints import Checkpoint
from rl.trainer.batches import BatchSource
from rl.trainer.callbacks import follow_sampling, monitored
from rl.trainer.evaluation import evaluate
from rl.trainer.event_log import EventLog
from rl.trainer.guards import Guards
from rl.trainer.loop import Evaluator, Loop, unless_stopped
from rl.trainer.prepared import Prepared
from rl.trainer.recovery import Recovery
from rl.trainer.scaling import follow_requests
from rl.weights.probe import Probe


@dataclass
class RunActors:
    """A run's actors, with their resources reserved. None has been started."""

    supervisor: Supervisor
    learner: LearnerPool
    engines: EnginePool | None
    workers: WorkerPool | None
    probe: Probe | None

    async def start(self, prepared: Prepared, start_learner: Callable[[], Awaitable[object]], display: Display) -> None:
        async def start(name: str, work: Callable[[], Awaitable[object]]) -> None:
            await work()
            display.phase(f"{name} ready")
            display.status("Starting")

        engines, workers, has_learner = self.engines, self.workers, prepared.recipe.has_learner
        roles = ["learner"] * has_learner + ["engines", "workers"] * bool(engines)
        display.phase(f"Starting: {', '.join(roles)}")
        learner = asyncio.ensure_future(start("Learner", start_learner) if has_learner else start_learner())
        starting: list[Awaitable[object]] = [learner]
        if engines and workers:
            # vLLM sizes its cache by watching the GPU's memory, which must hold still.
            after = learner if self.supervisor.runtime.placement.colocation else None
            starting.append(start("Engines", lambda: engines.start(after)))
            starting.append(start("Workers", lambda: workers.registry.start(prepared.model, prepared.max_seq_len)))
        await together(starting)

    async def abandon_groups(self) -> None:
        if self.workers:
            await self.workers.registry.abandon_groups()


@asynccontextmanager
async def assemble(
    prepared: Prepared,
    placement: Placement,
    cluster: Cluster,
    run: RunFolder,
    report: Report,
    display: Display,
    stop: asyncio.Event,
) -> AsyncIterator[RunActors]:
    recipe, background = prepared.recipe, BackgroundTasks()
    runtime = RayRuntime(placement, cluster, run.logs, recipe.job.secrets)
    try:
        await unless_stopped(runtime.reserve(display.warn), stop)
        supervisor = Supervisor(runtime, recipe.supervision, background, report)
        actors = RunActors(supervisor, LearnerPool(supervisor, _learner_spec(prepared, placement)), None, None, None)
        if placement.of("engine"):
            if recipe.guard.weights != "off":
                tokenizer = prepared.model.tokenizer()
                actors.probe = Probe.of(
                    tokenizer, prepared.max_seq_len, placement.dtype, recipe.guard.weights_tolerance
                )
            actors.engines = EnginePool(supervisor, engine_spec(prepared, placement), recipe, actors.probe)
            actors.workers = WorkerPool(supervisor, recipe, actors.engines, display.warn)
        yield actors
    finally:
        await background.close()
        runtime.close()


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
    display: Display
    stop: asyncio.Event

    def loop(self, source: BatchSource, evaluators: list[Evaluator]) -> Loop:
        recipe, actors = self.prepared.recipe, self.actors
        return Loop(
            recipe,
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
            Guards(recipe, self.placement.dtype, self.event_log, self.exporter),
            actors.probe,
        )

    async def start(self, loop: Loop, checkpoint: Checkpoint | None) -> Recovery:
        actors = self.actors
        recovery = Recovery(loop, actors.supervisor, actors.abandon_groups)
        await loop.wait(actors.start(self.prepared, lambda: recovery.start(checkpoint), self.display))
        settle_heap()
        if actors.engines:
            actors.supervisor.background.spawn(follow_requests(self.run, actors.engines, self.event_log))
        return recovery

    def evaluators(self) -> list[Evaluator]:
        """Those of the environments."""
        recipe, actors, workers, tasks = self.prepared.recipe, self.actors, self.actors.workers, self.prepared.held_out
        found: list[Evaluator] = []
        if workers and (graded := {env: own for env, own in tasks.items() if recipe.envs[env].graders}):
            found.append(lambda version: evaluate(recipe, graded, lambda r: workers.run(r, version)))
        if workers and self.prepared.teacher and tasks:
            found.append(
                lambda v: held_out_divergence(
                    recipe, tasks, lambda r: workers.run(r, v), actors.learner, actors.engines
                )
            )
        return found


@asynccontextmanager
async def set_up(
    prepared: Prepared, placement: Placement, cluster: Cluster, run: RunFolder, display: Display
) -> AsyncIterator[Trainer]:
    async with AsyncExitStack() as cleanup:
        stop = cleanup.enter_context(_stop_on_signals(display))
        display.shared = bool(placement.colocation) or (placement.device == "cpu" and len(cluster.nodes) == 1)
        display.shows_gap = prepared.recipe.rollout.quantization is not None
        exporter, callbacks = cleanup.enter_context(monitored(prepared.recipe, run, cluster.host, display))
        event_log, versions = EventLog(run, display, exporter), Versions(run)
        actors = await cleanup.enter_async_context(
            assemble(prepared, placement, cluster, run, event_log, display, stop)
        )
        yield Trainer(prepared, placement, run, actors, versions, event_log, exporter, callbacks, display, stop)


async def launch(
    prepared: Prepared,
    placement: Placement,
    cluster: Cluster,
    run: RunFolder,
    checkpoint: Checkpoint | None,
    display: Display,
) -> None:
    async with set_up(prepared, placement, cluster, run, display) as trainer:
        loop = trainer.loop(*_stage(trainer))
        loop.evaluates_aside = _can_evaluate_aside(prepared, trainer.actors)
        recovery = await trainer.start(loop, checkpoint)
        await recovery.train()
        await trainer.exporter.last_scrape()


def _can_evaluate_aside(prepared: Prepared, actors: RunActors) -> bool:
    """Not if the learner takes part, or needs the engines' GPUs, or if timing must not matter."""
    needs_learner = prepared.examples or prepared.teacher
    return bool(actors.engines and not (needs_learner or actors.engines.take_turns or prepared.recipe.deterministic))


def _stage(trainer: Trainer) -> tuple[BatchSource, list[Evaluator]]:
    """Where batches come from, and how a version is evaluated."""
    prepared, actors, evaluators = trainer.prepared, trainer.actors, trainer.evaluators()
    recipe, engines, workers = prepared.recipe, actors.engines, actors.workers
    dispatcher, background = None, actors.supervisor.background
    if engines and workers:
        if not prepared.examples:
            dispatcher = Dispatcher(recipe, prepared.train, trainer.versions, engines, workers, background)
        background.spawn(follow_sampling(trainer.exporter, engines, workers, dispatcher))
    if data := prepared.examples:
        supervised = ExampleSource(recipe, data, actors.learner, engines)
        return supervised, evaluators + [supervised.evaluate] * bool(data.held_out)
    assert dispatcher
    source = DistillationSource if prepared.teacher else RolloutSource
    return source(recipe, dispatcher, actors.learner, prepared.model), evaluators


def _learner_spec(prepared: Prepared, placement: Placement) -> LearnerSpec:
    recipe = prepared.recipe
    return LearnerSpec(
        prepared.model,
        recipe.learner,
        placement.device,
        placement.dtype,
        recipe.seed,
        reference=recipe.needs_reference,
        critic=recipe.critic is not None,
        critic_model=prepared.critic_model,
        deterministic=recipe.deterministic,
        teacher=prepared.teacher,
        reward_kind=recipe.stage.kind if isinstance(recipe.stage, RewardModelConfig) else None,
        float32_logits=recipe.float32_logits,
        direct=placement.direct,
    )


def engine_spec(prepared: Prepared, placement: Placement) -> EngineSpec:
    recipe, colocation = prepared.recipe, placement.colocation
    return EngineSpec(
        prepared.model,
        placement.backend,
        prepared.max_seq_len,
        placement.device,
        placement.dtype,
        recipe.rollout.tensor_parallel,
        recipe.seed,
        recipe.learner.lora,
        gpu_share=colocation.engine_share if colocation else None,
        sleeps=colocation is not None and colocation.mode == "turns",
        vllm=recipe.rollout.vllm,
        deterministic=recipe.deterministic,
        deltas=recipe.rollout.deltas,
        quantization=recipe.rollout.quantization,
        float32_logits=recipe.float32_logits,
    )


@contextmanager
def _stop_on_signals(display: Display) -> Iterator[asyncio.Event]:
    """The first signal lets the step in hand finish and be saved. A second ends the run at once."""
    stop, events, task = asyncio.Event(), asyncio.get_running_loop(), asyncio.current_task()

    def handle() -> None:
        if stop.is_set() and task:
            task.cancel()
        else:
            display.say("Stopping after the current step. Press Ctrl-C again to stop without saving.", "yellow")
            stop.set()

    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.getsignal(number) for number in numbers]
    for number in numbers:
        events.add_signal_handler(number, handle)
    try:
        yield stop
    finally:
        for number, handler in zip(numbers, before, strict=True):
            events.remove_signal_handler(number)
            signal.signal(number, handler)
