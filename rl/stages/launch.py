"""Starting a run's actors, and handing them to the loop."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager

from rl.engine.protocol import EngineSpec
from rl.learner.rank import LearnerSpec
from rl.orchestrator.activity import Activity
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.engines import Engines
from rl.orchestrator.fleet import Fleet
from rl.orchestrator.learner import Learner
from rl.orchestrator.placement import Plan
from rl.orchestrator.remote import settle_heap, together
from rl.orchestrator.rollouts import Rollouts
from rl.orchestrator.workers import Workers
from rl.runs.checkpoints import Checkpoint
from rl.runs.folder import RunFolder, Versions
from rl.stages.evaluation import Evaluation, evaluate
from rl.stages.loop import Loop, Source, unless_stopped
from rl.stages.prepared import Prepared
from rl.stages.reinforcement import RolloutSource
from rl.stages.supervised import DemonstrationSource
from rl.telemetry.display import Display
from rl.telemetry.prometheus import Exporter


async def launch(
    prepared: Prepared,
    plan: Plan,
    cluster: Cluster,
    run: RunFolder,
    checkpoint: Checkpoint | None,
    display: Display,
) -> None:
    recipe = prepared.recipe
    async with AsyncExitStack() as cleanup:
        stop = cleanup.enter_context(_stop_on_signals(display))
        display.shared = bool(plan.sharing) or (plan.device == "cpu" and len(cluster.nodes) == 1)
        exporter = Exporter()
        url = cleanup.enter_context(exporter.serving(cluster.host, recipe.metrics.port))
        run.update_info(metrics_url=url)
        display.say(f"Metrics: {url}")
        fleet, activity = Fleet(plan, cluster, run.logs), Activity()
        cleanup.callback(fleet.close)
        cleanup.push_async_callback(activity.close)
        await unless_stopped(fleet.reserve(), stop)

        learner = Learner(fleet, _learner_spec(prepared, plan))
        engines = Engines(fleet, _engine_spec(prepared, plan), recipe.rollout, activity, display.warn)
        workers, versions = Workers(fleet, recipe, engines, display.warn), Versions(run)
        evaluators: list[Callable[[], Awaitable[Evaluation]]] = []
        if prepared.held_out:
            evaluators.append(lambda: evaluate(recipe, prepared.held_out, lambda r: workers.run(r, engines.versions)))
        source: Source
        if data := prepared.demonstrations:
            source = supervised = DemonstrationSource(recipe, data, learner, engines)
            evaluators += [supervised.evaluate] * bool(data.held_out)
        else:
            rollouts = Rollouts(recipe, prepared.train, versions, engines, workers, activity)
            source = RolloutSource(recipe, rollouts, learner, prepared.model)
        sampling = engines if engines.remotes else None
        loop = Loop(recipe, run, versions, source, learner, sampling, evaluators, display, exporter, stop)

        async def start_learner() -> None:
            if obstacle := await learner.start(run.path):
                display.warn(f"The learner uses plain sequences instead of prefix trees, because {obstacle}.")
            if checkpoint:
                await loop.resume(checkpoint)
            await learner.release_memory()

        async def start(name: str, work: Callable[[], Awaitable[None]]) -> None:
            await work()
            display.phase(f"{name} ready")
            display.status("Starting")

        roles: dict[str, Callable[[], Awaitable[None]]] = {"Learner": start_learner}
        if sampling:
            roles |= {"Engines": engines.start, "Workers": lambda: workers.start(prepared.model, prepared.max_seq_len)}
        display.phase(f"Starting: {', '.join(roles).lower()}")
        if plan.sharing:  # vLLM sizes its cache by watching the GPU's memory, which must hold still meanwhile.
            await unless_stopped(start("Learner", roles.pop("Learner")), stop)
        await unless_stopped(together(start(*role) for role in roles.items()), stop)
        settle_heap()
        await loop.train()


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
    )


def _engine_spec(prepared: Prepared, plan: Plan) -> EngineSpec:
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
