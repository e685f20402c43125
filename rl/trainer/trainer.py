"""Starting a run's actors, and handing them to the loop."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass

from rl.config.stages import RewardModelConfig
from rl.core.events import Report
from rl.core.heap import settle_heap
from rl.engine.protocol import EngineSpec
from rl.learner.rank import LearnerSpec
from rl.methods.common.example_source import ExampleSource
from rl.methods.distill import DistillationSource, held_out_divergence
from rl.methods.rl import RolloutSource
from rl.orchestrator.background import Activity
from rl.orchestrator.dispatcher import Rollouts
from rl.orchestrator.engine_pool import Engines
from rl.orchestrator.learner_pool import Learner
from rl.orchestrator.placement import Plan
from rl.orchestrator.runtime.actor import together
from rl.orchestrator.runtime.ray.cluster import Cluster
from rl.orchestrator.runtime.ray.runtime import Fleet
from rl.orchestrator.supervisor import Supervisor
from rl.orchestrator.worker_pool import Workers
from rl.runs.folder import RunFolder, Versions
from rl.runs.monitoring.callback import Outlet
from rl.runs.monitoring.display import Display
from rl.runs.monitoring.prometheus import Exporter
from rl.runs.storage.checkpoints import Checkpoint
from rl.trainer.batches import Source
from rl.trainer.callbacks import follow_sampling, monitored
from rl.trainer.evaluation import evaluate
from rl.trainer.event_log import Journal
from rl.trainer.guards import Watchers
from rl.trainer.loop import Evaluator, Loop, unless_stopped
from rl.trainer.prepared import Prepared
from rl.trainer.recovery import Recovery
from rl.trainer.scaling import follow_requests
from rl.weights.probe import Probe


@dataclass
class Cast:
    """A run's actors, with their resources reserved. None has been started."""

    supervisor: Supervisor
    learner: Learner
    engines: Engines | None
    workers: Workers | None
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
            after = learner if self.supervisor.fleet.plan.sharing else None
            starting.append(start("Engines", lambda: engines.start(after)))
            starting.append(start("Workers", lambda: workers.crew.start(prepared.model, prepared.max_seq_len)))
        await together(starting)

    async def abandon_groups(self) -> None:
        if self.workers:
            await self.workers.crew.abandon_groups()


@asynccontextmanager
async def assemble(
    prepared: Prepared,
    plan: Plan,
    cluster: Cluster,
    run: RunFolder,
    report: Report,
    display: Display,
    stop: asyncio.Event,
) -> AsyncIterator[Cast]:
    recipe, activity = prepared.recipe, Activity()
    fleet = Fleet(plan, cluster, run.logs, recipe.job.secrets)
    try:
        await unless_stopped(fleet.reserve(display.warn), stop)
        supervisor = Supervisor(fleet, recipe.supervision, activity, report)
        cast = Cast(supervisor, Learner(supervisor, _learner_spec(prepared, plan)), None, None, None)
        if plan.of("engine"):
            if recipe.guard.weights != "off":
                tokenizer = prepared.model.tokenizer()
                cast.probe = Probe.of(tokenizer, prepared.max_seq_len, plan.dtype, recipe.guard.weights_tolerance)
            cast.engines = Engines(supervisor, engine_spec(prepared, plan), recipe, cast.probe)
            cast.workers = Workers(supervisor, recipe, cast.engines, display.warn)
        yield cast
    finally:
        await activity.close()
        fleet.close()


@dataclass
class Setting:
    """All that the loop needs but its source of batches."""

    prepared: Prepared
    plan: Plan
    run: RunFolder
    cast: Cast
    versions: Versions
    journal: Journal
    exporter: Exporter
    outlets: list[Outlet]
    display: Display
    stop: asyncio.Event

    def loop(self, source: Source, evaluators: list[Evaluator]) -> Loop:
        recipe, cast = self.prepared.recipe, self.cast
        return Loop(
            recipe,
            self.run,
            self.versions,
            source,
            cast.learner,
            cast.engines,
            evaluators,
            self.display,
            self.outlets,
            self.stop,
            cast.supervisor,
            self.journal,
            Watchers(recipe, self.plan.dtype, self.journal, self.exporter),
            cast.probe,
        )

    async def start(self, loop: Loop, checkpoint: Checkpoint | None) -> Recovery:
        cast = self.cast
        recovery = Recovery(loop, cast.supervisor, cast.abandon_groups)
        await loop.wait(cast.start(self.prepared, lambda: recovery.start(checkpoint), self.display))
        settle_heap()
        if cast.engines:
            cast.supervisor.activity.spawn(follow_requests(self.run, cast.engines, self.journal))
        return recovery

    def evaluators(self) -> list[Evaluator]:
        """Those of the environments."""
        recipe, cast, workers, tasks = self.prepared.recipe, self.cast, self.cast.workers, self.prepared.held_out
        found: list[Evaluator] = []
        if workers and (graded := {env: own for env, own in tasks.items() if recipe.envs[env].graders}):
            found.append(lambda version: evaluate(recipe, graded, lambda r: workers.run(r, version)))
        if workers and self.prepared.teacher and tasks:
            found.append(
                lambda v: held_out_divergence(recipe, tasks, lambda r: workers.run(r, v), cast.learner, cast.engines)
            )
        return found


@asynccontextmanager
async def set_up(
    prepared: Prepared, plan: Plan, cluster: Cluster, run: RunFolder, display: Display
) -> AsyncIterator[Setting]:
    async with AsyncExitStack() as cleanup:
        stop = cleanup.enter_context(_stop_on_signals(display))
        display.shared = bool(plan.sharing) or (plan.device == "cpu" and len(cluster.nodes) == 1)
        display.shows_gap = prepared.recipe.rollout.quantization is not None
        exporter, outlets = cleanup.enter_context(monitored(prepared.recipe, run, cluster.host, display))
        journal, versions = Journal(run, display, exporter), Versions(run)
        cast = await cleanup.enter_async_context(assemble(prepared, plan, cluster, run, journal, display, stop))
        yield Setting(prepared, plan, run, cast, versions, journal, exporter, outlets, display, stop)


async def launch(
    prepared: Prepared, plan: Plan, cluster: Cluster, run: RunFolder, checkpoint: Checkpoint | None, display: Display
) -> None:
    async with set_up(prepared, plan, cluster, run, display) as setting:
        loop = setting.loop(*_stage(setting))
        loop.evaluates_aside = _can_evaluate_aside(prepared, setting.cast)
        recovery = await setting.start(loop, checkpoint)
        await recovery.train()
        await setting.exporter.last_scrape()


def _can_evaluate_aside(prepared: Prepared, cast: Cast) -> bool:
    """Not if the learner takes part, or needs the engines' GPUs, or if timing must not matter."""
    needs_learner = prepared.examples or prepared.teacher
    return bool(cast.engines and not (needs_learner or cast.engines.take_turns or prepared.recipe.deterministic))


def _stage(setting: Setting) -> tuple[Source, list[Evaluator]]:
    """Where batches come from, and how a version is evaluated."""
    prepared, cast, evaluators = setting.prepared, setting.cast, setting.evaluators()
    recipe, engines, workers = prepared.recipe, cast.engines, cast.workers
    rollouts, activity = None, cast.supervisor.activity
    if engines and workers:
        if not prepared.examples:
            rollouts = Rollouts(recipe, prepared.train, setting.versions, engines, workers, activity)
        activity.spawn(follow_sampling(setting.exporter, engines, workers, rollouts))
    if data := prepared.examples:
        supervised = ExampleSource(recipe, data, cast.learner, engines)
        return supervised, evaluators + [supervised.evaluate] * bool(data.held_out)
    assert rollouts
    source = DistillationSource if prepared.teacher else RolloutSource
    return source(recipe, rollouts, cast.learner, prepared.model), evaluators


def _learner_spec(prepared: Prepared, plan: Plan) -> LearnerSpec:
    recipe = prepared.recipe
    return LearnerSpec(
        prepared.model,
        recipe.learner,
        plan.device,
        plan.dtype,
        recipe.seed,
        reference=recipe.needs_reference,
        critic=recipe.critic is not None,
        critic_model=prepared.critic_model,
        deterministic=recipe.deterministic,
        teacher=prepared.teacher,
        reward_kind=recipe.stage.kind if isinstance(recipe.stage, RewardModelConfig) else None,
        float32_logits=recipe.float32_logits,
        direct=plan.direct,
    )


def engine_spec(prepared: Prepared, plan: Plan) -> EngineSpec:
    recipe, sharing = prepared.recipe, plan.sharing
    return EngineSpec(
        prepared.model,
        plan.backend,
        prepared.max_seq_len,
        plan.device,
        plan.dtype,
        recipe.rollout.tensor_parallel,
        recipe.seed,
        recipe.learner.lora,
        gpu_share=sharing.engine_share if sharing else None,
        sleeps=sharing is not None and sharing.mode == "turns",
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
