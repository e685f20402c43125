"""Connecting a run to Prometheus and to the sinks."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rl.config.recipe import Recipe
from rl.orchestrator.dispatcher import Rollouts
from rl.orchestrator.engine_pool import Engines
from rl.orchestrator.worker_pool import Workers
from rl.runs.folder import RunFolder
from rl.runs.monitoring.callback import Outlet
from rl.runs.monitoring.discovery import announced
from rl.runs.monitoring.display import Display
from rl.runs.monitoring.prometheus import Exporter
from rl.runs.monitoring.sinks import TensorBoard, WeightsAndBiases
from rl.trainer.loop import Stopped

_REFRESH_S = 1.0


@contextmanager
def monitored(recipe: Recipe, run: RunFolder, host: str, display: Display) -> Iterator[tuple[Exporter, list[Outlet]]]:
    """Gives the exporter, and every outlet, of which it is one."""
    config = recipe.metrics
    exporter = Exporter(recipe.steps, recipe.graders)
    with ExitStack() as cleanup:
        address = cleanup.enter_context(exporter.serving(host, config.port))
        targets = Path(config.targets) if config.targets else None
        label = cleanup.enter_context(announced(run.path, targets, address, (Stopped, asyncio.CancelledError)))
        run.update_info(metrics_url=f"http://{address}/metrics", id=run.info().get("id") or secrets.token_hex(6))
        display.say(f'Metrics: http://{address}/metrics, as run="{label}"')
        outlets: list[Outlet] = [exporter]
        if config.tensorboard:
            outlets.append(TensorBoard(run.path / "tensorboard", display.warn))
        if config.wandb:
            outlets.append(WeightsAndBiases(config.wandb, run.path, run.info()["id"], run.recipe(), display.warn))
        for outlet in outlets:
            cleanup.callback(outlet.close)
        yield exporter, outlets


async def follow_sampling(exporter: Exporter, engines: Engines, workers: Workers, rollouts: Rollouts | None) -> None:
    """These figures matter most when no step ends, so they do not wait for one."""
    workers.on_graded = exporter.graded
    while True:
        queues = {"running": rollouts.scheduler.running, "ready": rollouts.scheduler.ready} if rollouts else {}
        exporter.queues({**queues, "grading": workers.grading})
        exporter.engines(engines.states())
        await asyncio.sleep(_REFRESH_S)
