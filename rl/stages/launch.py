"""Starting a run's actors, and handing them to the loop."""

import asyncio
import signal
from collections.abc import Awaitable, Iterator
from contextlib import AsyncExitStack, contextmanager

from rl.engine.protocol import EngineSpec
from rl.learner.rank import LearnerSpec
from rl.orchestrator.activity import Activity
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.engines import Engines
from rl.orchestrator.fleet import Fleet
from rl.orchestrator.learner import Learner
from rl.orchestrator.placement import Plan
from rl.orchestrator.remote import together
from rl.orchestrator.rollouts import Rollouts
from rl.orchestrator.workers import Workers
from rl.runs.checkpoints import Checkpoint
from rl.runs.folder import RunFolder, Versions
from rl.stages.evaluation import Evaluation, evaluate
from rl.stages.loop import Loop, unless_stopped
from rl.stages.preflight import Prepared
from rl.stages.reinforcement import RolloutSource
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
    recipe, model, rollout = prepared.recipe, prepared.model, prepared.recipe.rollout
    async with AsyncExitStack() as cleanup:
        stop = cleanup.enter_context(_stop_on_signals(display))
        exporter = Exporter()
        url = cleanup.enter_context(exporter.serving(cluster.host, recipe.metrics.port))
        run.update_info(metrics_url=url)
        display.say(f"Metrics: {url}")
        fleet, activity = Fleet(plan, cluster, run.logs), Activity()
        cleanup.callback(fleet.close)
        cleanup.push_async_callback(activity.close)
        await unless_stopped(fleet.reserve(), stop)

        engine_spec = EngineSpec(
            model,
            plan.backend,
            prepared.max_seq_len,
            plan.device,
            plan.dtype,
            rollout.tensor_parallel,
            recipe.seed,
        )
        engines = Engines(fleet, engine_spec, rollout.kv_cache == "recompute", activity)
        learner = Learner(fleet, LearnerSpec(model, recipe.learner, plan.device, plan.dtype, recipe.seed))
        workers = Workers(fleet, recipe, engines)
        versions = Versions(run)
        source = RolloutSource(recipe, Rollouts(recipe, prepared.train, versions, engines, workers, activity))

        def held_out() -> Awaitable[Evaluation]:
            return evaluate(recipe, prepared.held_out, lambda request: workers.run(request, engines.versions))

        loop = Loop(
            recipe,
            run,
            versions,
            source,
            learner,
            engines,
            held_out if prepared.held_out else None,
            display,
            exporter,
            stop,
        )

        async def start_learner() -> None:
            if obstacle := await learner.start():
                display.warn(f"The learner uses plain sequences instead of prefix trees, because {obstacle}.")
            if checkpoint:
                await loop.resume(checkpoint)

        async def announce(work: Awaitable[None], name: str) -> None:
            await work
            display.phase(f"{name} ready")

        display.phase("Starting the engines, the learner and the workers")
        starting = {
            "Engines": engines.start(),
            "Learner": start_learner(),
            "Workers": workers.start(model, prepared.max_seq_len),
        }
        await unless_stopped(together(announce(work, name) for name, work in starting.items()), stop)
        await loop.train()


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
