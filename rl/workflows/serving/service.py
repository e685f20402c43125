"""Putting the server and the one training loop side by side."""

import asyncio
import logging
import socket
import sqlite3
import time
from contextlib import AsyncExitStack, closing
from typing import NoReturn

from rl.core.concurrency import first, together
from rl.core.errors import describe
from rl.methods.recipes import method_of
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.placement import Placement
from rl.rollout.gateway.server import serving
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.checkpoints import Checkpoint
from rl.trainer.loop import Stopped
from rl.trainer.prepared import Prepared
from rl.trainer.recovery import Recovery
from rl.trainer.trainer import Trainer, set_up
from rl.workflows.serving.access import RIGHTS, Access, given_keys, settle_keys, variable
from rl.workflows.serving.completions import Completions
from rl.workflows.serving.frontend import Frontend
from rl.workflows.serving.gate import Gate
from rl.workflows.serving.metrics import ServeMetrics
from rl.workflows.serving.releases import Releases
from rl.workflows.serving.servers import Servers
from rl.workflows.serving.source import LiveSource
from rl.workflows.serving.store import STATES, Store

log = logging.getLogger(__name__)

_DRAIN_S = 30
_EXPIRE_EVERY_S = 60


async def launch(
    listener: socket.socket,
    prepared: Prepared,
    placement: Placement,
    cluster: Cluster,
    run: RunFolder,
    checkpoint: Checkpoint | None,
    display: Display,
) -> None:
    recipe, config = prepared.recipe, prepared.recipe.serve
    async with AsyncExitStack() as cleanup:
        access = Access(settle_keys(run), config)
        store = cleanup.enter_context(closing(Store(run.path / "traffic.db", config)))
        await store.reopen()
        trainer = await cleanup.enter_async_context(set_up(prepared, placement, cluster, run, display))
        actors, servers = trainer.actors, Servers(trainer, cluster.host)
        metrics = ServeMetrics(trainer.exporter.registry)
        cleanup.push_async_callback(servers.close)
        releases = Releases(run, servers, metrics, f"{placement.device} {placement.dtype}")
        completions = Completions(config, recipe.rollout, access, store, servers, metrics)
        frontend = Frontend(completions, access, store, servers, releases, metrics)
        await cleanup.enter_async_context(serving(listener, frontend.routes(), config.max_request_bytes, _DRAIN_S))
        run.update_info(serve_url=(url := _url(listener, cluster)))
        servers.background.spawn(_keep_house(frontend))

        gate = Gate(trainer, frontend.releases)
        evaluators = method_of(recipe).evaluators(prepared, actors)
        gate.loop = loop = trainer.loop(LiveSource(trainer, store, gate), evaluators)
        loop.on_evaluated = gate.review
        recovery, _ = await together([trainer.start(loop, checkpoint), loop.wait(servers.engines.start())])
        assert recovery
        await loop.wait(gate.open())
        display.say(f"Serving step {frontend.releases.serving} at {url}", "green")
        if stored := [right for right in RIGHTS if right not in given_keys()]:
            display.say(
                f"Keys are in {run.path / 'keys.json'}, since these are not set: {', '.join(map(variable, stored))}"
            )
        await first(_learn(recovery, trainer, frontend), servers.background.failure())


def _url(listener: socket.socket, cluster: Cluster) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": cluster.host, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


async def _learn(recovery: Recovery, trainer: Trainer, frontend: Frontend) -> None:
    """If learning fails for good, users are still served, and the failure is raised once the server is stopped."""
    try:
        await recovery.train()
    except Stopped:
        raise
    except Exception as error:
        trainer.run.make_room()
        log.exception("Learning stopped")
        frontend.learning_error = describe(error)
        frontend.metrics.learning.set(0)
        await trainer.actors.supervisor.background.close()
        trainer.actors.learner.stop()
        frontend.servers.report(
            "learning_stopped", f"Learning has stopped, but users are still served. {describe(error)}"
        )
        trainer.display.status("Serving, without learning")
        await trainer.stop.wait()
        raise


async def _keep_house(frontend: Frontend) -> NoReturn:
    due = 0.0
    while True:
        if time.monotonic() >= due:
            due = time.monotonic() + _EXPIRE_EVERY_S
            try:
                await frontend.store.expire()
            except sqlite3.Error:
                log.exception("Old replies could not be deleted. That is tried again in a minute")
        for state in STATES:
            frontend.metrics.replies.labels(state).set(frontend.store.counts[state])
        for right in RIGHTS:
            frontend.metrics.in_hand.labels(right).set(frontend.access.in_hand[right])
        await asyncio.sleep(1)
