"""Putting the server and the one training loop side by side."""

import asyncio
import logging
import socket
import sqlite3
import time
from contextlib import AsyncExitStack, closing
from typing import NoReturn

from rl.core.errors import describe
from rl.orchestrator.placement import Plan
from rl.orchestrator.runtime.actor import first, together
from rl.orchestrator.runtime.ray.cluster import Cluster
from rl.rollout.gateway.server import serving
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.checkpoints import Checkpoint
from rl.trainer.callbacks import follow_sampling
from rl.trainer.loop import Stopped
from rl.trainer.prepared import Prepared
from rl.trainer.recovery import Recovery
from rl.trainer.trainer import Setting, set_up
from rl.workflows.serving.access import RIGHTS, Access, given_keys, settle_keys, variable
from rl.workflows.serving.frontend import Front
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
    plan: Plan,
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
        setting = await cleanup.enter_async_context(set_up(prepared, plan, cluster, run, display))
        servers, metrics, cast = Servers(setting, cluster.host), ServeMetrics(setting.exporter.registry), setting.cast
        cleanup.push_async_callback(servers.close)
        releases = Releases(run, servers, metrics, f"{plan.device} {plan.dtype}")
        front = Front(recipe, access, store, servers, releases, metrics)
        await cleanup.enter_async_context(serving(listener, front.routes(), config.max_request_bytes, _DRAIN_S))
        run.update_info(serve_url=(url := _url(listener, cluster)))
        servers.activity.spawn(_keep_house(front))
        assert cast.engines and cast.workers
        cast.supervisor.activity.spawn(follow_sampling(setting.exporter, cast.engines, cast.workers, None))

        gate = Gate(setting, front.releases)
        gate.loop = loop = setting.loop(LiveSource(setting, store, gate), setting.evaluators())
        loop.on_evaluated = gate.review
        recovery, _ = await together([setting.start(loop, checkpoint), loop.wait(servers.engines.start())])
        assert recovery
        await loop.wait(gate.open())
        display.say(f"Serving step {front.releases.serving} at {url}", "green")
        if stored := [right for right in RIGHTS if right not in given_keys()]:
            display.say(
                f"Keys are in {run.path / 'keys.json'}, since these are not set: {', '.join(map(variable, stored))}"
            )
        await first(_learn(recovery, setting, front), servers.activity.failure())


def _url(listener: socket.socket, cluster: Cluster) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": cluster.host, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


async def _learn(recovery: Recovery, setting: Setting, front: Front) -> None:
    """If learning fails for good, users are still served, and the failure is raised once the server is stopped."""
    try:
        await recovery.train()
    except Stopped:
        raise
    except Exception as error:
        setting.run.make_room()
        log.exception("Learning stopped")
        front.learning_error = describe(error)
        front.metrics.learning.set(0)
        await setting.cast.supervisor.activity.close()
        setting.cast.learner.stop()
        front.servers.report("learning_stopped", f"Learning has stopped, but users are still served. {describe(error)}")
        setting.display.status("Serving, without learning")
        await setting.stop.wait()
        raise


async def _keep_house(front: Front) -> NoReturn:
    due = 0.0
    while True:
        if time.monotonic() >= due:
            due = time.monotonic() + _EXPIRE_EVERY_S
            try:
                await front.store.expire()
            except sqlite3.Error:
                log.exception("Old replies could not be deleted. That is tried again in a minute")
        for state in STATES:
            front.metrics.replies.labels(state).set(front.store.counts[state])
        for right in RIGHTS:
            front.metrics.in_hand.labels(right).set(front.access.in_hand[right])
        await asyncio.sleep(1)
