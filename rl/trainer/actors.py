"""A stage's actors: what each is started with, and starting and ending them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rl.core.concurrency import together
from rl.core.events import Report
from rl.core.plugins import registered
from rl.engine.protocol import EngineSpec
from rl.learner.rank import LearnerSpec
from rl.orchestrator.background import BackgroundTasks
from rl.orchestrator.call_journal import CallJournal, JournalSpec
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.engine_pool import EnginePool
from rl.orchestrator.episode_store import EpisodeStore
from rl.orchestrator.learner_pool import LearnerPool
from rl.orchestrator.placement import Placement
from rl.orchestrator.runtime.protocol import new_runtime
from rl.orchestrator.supervisor import Supervisor
from rl.orchestrator.worker_pool import WorkerPool
from rl.orchestrator.worker_registry import WorkerSpec
from rl.rollout.grading.failures import FailureLog
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.trainer.loop import unless_stopped
from rl.trainer.prepared import Prepared
from rl.weights.probe import Probe


@dataclass
class RunActors:
    """A stage's pools of actors. Without environments it has no engines and no workers."""

    supervisor: Supervisor
    learner: LearnerPool
    steps_of: Mapping[int, int]
    """The step behind each version of the weights."""
    engines: EnginePool | None = None
    workers: WorkerPool | None = None
    probe: Probe | None = None

    async def start(self, start_learner: Callable[[], Awaitable[object]], display: Display) -> None:
        async def start(name: str, work: Callable[[], Awaitable[object]]) -> None:
            await work()
            display.phase(f"{name} ready")
            display.status("Starting")

        engines, workers, placement = self.engines, self.workers, self.supervisor.runtime.placement
        has_learner = bool(placement.of("learner"))
        roles = ["learner"] * has_learner + ["engines", "workers"] * bool(engines)
        display.phase(f"Starting: {', '.join(roles)}")
        learner = asyncio.ensure_future(start("Learner", start_learner) if has_learner else start_learner())
        starting: list[Awaitable[object]] = [learner]
        if engines and workers:
            # vLLM sizes its cache by watching the GPU's memory, which must hold still. And a learner that starts adds
            # environment variables, which can crash a thread of its process that reads one, as MKL's first call does.
            must_wait = placement.colocation or self.supervisor.runtime.is_one_process
            after = learner if must_wait else None
            starting.append(start("Engines", lambda: engines.start(after)))
            starting.append(start("Workers", workers.start))
        await together(starting)

    async def abandon_groups(self) -> None:
        if self.workers:
            await self.workers.registry.abandon_groups()


@asynccontextmanager
async def reserved_actors(
    prepared: Prepared,
    placement: Placement,
    cluster: Cluster,
    run: RunFolder,
    steps_of: Mapping[int, int],
    report: Report,
    display: Display,
    stop: asyncio.Event,
) -> AsyncIterator[RunActors]:
    """None has been started yet. All are ended when the block is left."""
    recipe, background = prepared.recipe, BackgroundTasks()
    runtime = new_runtime(cluster, placement, run.logs, recipe.job.secrets)
    try:
        await unless_stopped(runtime.reserve(display.warn), stop)
        supervisor = Supervisor(runtime, recipe.supervision, background, report)
        actors = RunActors(supervisor, LearnerPool(supervisor, _learner_spec(prepared, placement)), steps_of)
        if placement.of("engine"):
            if recipe.guard.weights != "off":
                tokenizer, tolerance = prepared.model.tokenizer(), recipe.guard.weights_tolerance
                actors.probe = Probe.of(tokenizer, prepared.max_seq_len, placement.dtype, tolerance)
            spec, failures = engine_spec(prepared, placement), FailureLog(report, recipe.strict)
            actors.engines = EnginePool(supervisor, spec, recipe.rollout, recipe.guard, actors.probe)
            store = EpisodeStore(supervisor, recipe.episodes, run.scratch, display.say)
            journal = _new_journal(prepared, run, store, steps_of, report)
            actors.workers = WorkerPool(
                supervisor, _worker_spec(prepared), actors.engines, store, failures, display.warn, journal
            )
        yield actors
    finally:
        try:
            await background.close()
        finally:
            runtime.close()


def _new_journal(
    prepared: Prepared, run: RunFolder, store: EpisodeStore, steps_of: Mapping[int, int], report: Report
) -> CallJournal | None:
    recipe = prepared.recipe
    if not prepared.replayable or recipe.deterministic:  # That samples the same tokens again anyway.
        return None
    spec = JournalSpec(run.journal, prepared.replayable, recipe.rollout.most_staleness, prepared.training_digest)
    return CallJournal(spec, store, steps_of, report)


def _worker_spec(prepared: Prepared) -> WorkerSpec:
    recipe = prepared.recipe
    return WorkerSpec(
        recipe.envs,
        recipe.graders,
        recipe.frozen,
        recipe.grading,
        prepared.model,
        recipe.rollout,
        prepared.max_seq_len,
        recipe.deterministic,
    )


def _learner_spec(prepared: Prepared, placement: Placement) -> LearnerSpec:
    recipe = prepared.recipe
    is_users_method = recipe.stage.use not in registered("method")
    return LearnerSpec(
        prepared.model,
        recipe.learner,
        placement.device,
        placement.dtype,
        recipe.seed,
        reference=prepared.needs_reference,
        critic=prepared.critic is not None,
        critic_model=prepared.critic_model,
        deterministic=recipe.deterministic,
        teacher=prepared.teacher,
        reward_kind=prepared.reward_kind,
        float32_logits=recipe.float32_logits,
        transport=placement.transport,
        method=recipe.stage.plugin if is_users_method else None,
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
        records_routes=recipe.learner.replay_routing,
        float32_logits=recipe.float32_logits,
    )
