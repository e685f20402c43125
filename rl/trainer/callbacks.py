"""Connecting a run to Prometheus and to the other callbacks."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rl.config.operations import MetricsConfig
from rl.orchestrator.engine_pool import EnginePool
from rl.orchestrator.worker_pool import WorkerPool
from rl.runs.folder import RunFolder
from rl.runs.monitoring.callback import Callback
from rl.runs.monitoring.discovery import announced
from rl.runs.monitoring.display import Display
from rl.runs.monitoring.prometheus import Exporter
from rl.runs.monitoring.sinks import TensorBoard, WeightsAndBiases
from rl.trainer.batches import BatchSource
from rl.trainer.loop import Stopped

_REFRESH_S = 1.0


@contextmanager
def monitored(
    config: MetricsConfig, exporter: Exporter, run: RunFolder, host: str, display: Display
) -> Iterator[list[Callback]]:
    """Serves the exporter's metrics. Gives every callback, of which it is one."""
    with ExitStack() as cleanup:
        address = cleanup.enter_context(exporter.serving(host, config.port))
        targets = Path(config.targets) if config.targets else None
        label = cleanup.enter_context(
            announced(run.path, targets, address, (Stopped, asyncio.CancelledError, KeyboardInterrupt))
        )
        run.update_info(metrics_url=f"http://{address}/metrics", id=run.info().get("id") or secrets.token_hex(6))
        display.say(f'Metrics: http://{address}/metrics, as run="{label}"')
        callbacks: list[Callback] = [exporter]
        if config.tensorboard:
            callbacks.append(TensorBoard(run.path / "tensorboard", display.warn))
        if config.wandb:
            callbacks.append(WeightsAndBiases(config.wandb, run.path, run.info()["id"], run.recipe(), display.warn))
        for callback in callbacks:
            cleanup.callback(callback.close)
        yield callbacks


async def follow_sampling(exporter: Exporter, engines: EnginePool, workers: WorkerPool, source: BatchSource) -> None:
    """These figures matter most when no step ends, so they do not wait for one."""
    workers.on_graded = exporter.graded
    while True:
        exporter.queues({**source.queues(), "grading": workers.grading})
        exporter.engines(engines.states())
        await asyncio.sleep(_REFRESH_S)
