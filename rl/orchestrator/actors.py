"""The Ray actors: thin shells around plain classes.

Each imports its class only after `_Shell` has set the process up, since torch and vLLM read their
variables on import.
"""

from __future__ import annotations

import asyncio
import dataclasses
import faulthandler
import functools
import logging
import os
import resource
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray

from rl.core.heap import hurry_start, settle_heap
from rl.core.secrets import ScrubbedFile, hide
from rl.orchestrator.runtime.actor import Actor, EngineHandle

if TYPE_CHECKING:
    from rl.config.grader import GraderConfig
    from rl.config.recipe import EnvConfig, FrozenConfig
    from rl.core.types import Rollout, Score
    from rl.engine.failover import Route
    from rl.engine.protocol import EngineSpec, Output, Request, UpdateReport
    from rl.models.files import ModelFiles
    from rl.rollout.runner import GroupRequest
    from rl.weights.manifest import WeightManifest


@dataclass(frozen=True)
class Setup:
    log: Path
    secret: bytes = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    hidden: dict[str, bool] = field(repr=False)


class _Shell:
    def __init__(self, setup: Setup) -> None:
        hurry_start()
        os.environ.update(setup.environment)
        hide(setup.hidden)
        self._secret = setup.secret
        self._host = ray.util.get_node_ip_address()
        # Left to themselves, gloo and NCCL may pick an interface that other nodes cannot reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == self._host for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        # On a node that cannot see the run's folder, output stays in Ray's own logs.
        self._log = setup.log if setup.log.parent.is_dir() else None
        if self._log:
            with self._log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        sys.stdout = sys.stderr = ScrubbedFile(2)
        faulthandler.enable()
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s", force=True)

    def place(self) -> dict[str, Any]:
        return {"pid": os.getpid(), "host": self._host}

    def check(self, stuck_s: float) -> dict[str, float]:
        """Answering is the sign of life."""
        return {}

    def peak_memory(self) -> dict[str, float]:
        torch = sys.modules.get("torch")
        gpu = {"GPU": torch.cuda.max_memory_reserved()} if torch and torch.cuda.is_initialized() else {}
        return {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, **gpu}


class EngineActor(_Shell):
    def import_libraries(self, spec: EngineSpec) -> None:
        """The slow part of a start, which needs no device."""
        if spec.backend == "vllm":
            from rl.engine.vllm_backend import import_vllm

            import_vllm(spec)

    def start(self, spec: EngineSpec) -> str:
        from rl.engine.engine import Engine

        self._engine = Engine(spec, self._secret, self._host)
        settle_heap()
        return self._engine.relay_address()

    def check(self, stuck_s: float) -> dict[str, float]:
        return self._engine.check(stuck_s)

    def score(self, ids: list[int]) -> list[float]:
        return self._engine.score(ids)

    def forget(self, clients: str) -> None:
        self._engine.forget(clients)

    def abandon(self, version: int) -> None:
        self._engine.abandon(version)

    def submit(self, client: str, requests: list[Request]) -> None:
        self._engine.submit(client, requests)

    def collect(self, client: str, wait_s: float) -> list[Output]:
        return self._engine.collect(client, wait_s)

    def cancel(self, requests: list[str]) -> None:
        self._engine.cancel(requests)

    def update(self, manifest: WeightManifest, *how: Any) -> UpdateReport:
        return self._engine.update(manifest, *how)

    def set_asleep(self, asleep: bool) -> None:
        self._engine.set_asleep(asleep)


def _has_spare_memory() -> bool:
    """Whether a third of the node's is free, counted as Ray does when it ends workers for lack of it."""
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    return get_used_memory() < get_system_memory() * 2 / 3


class LearnerActor(_Shell):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        from rl.learner.rank import LearnerRank

        self._rank = LearnerRank(self._host, self._secret, _has_spare_memory)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._rank, method)(*arguments)


class _Worker(_Shell):
    async def declare(self, models: dict[str, FrozenConfig], owner: str) -> None:
        """`owner` begins the names under which engines know this worker."""
        from rl.engine.failover import FailoverClient
        from rl.rollout.frozen import declare

        self._policy = FailoverClient(owner)
        self._frozen = {name: FailoverClient(owner) for name, config in models.items() if not config.url}
        declare(models, {name: lambda pool=pool: pool.generate for name, pool in self._frozen.items()})

    async def connect(self, engines: dict[str, Actor], frozen: dict[str, dict[str, Actor]]) -> None:
        for pool, actors in ((self._policy, engines), *((self._frozen[name], frozen[name]) for name in frozen)):
            pool.connect({name: EngineHandle(actor) for name, actor in actors.items()})


class EnvActor(_Worker):
    async def start(
        self, envs: dict[str, EnvConfig], model: ModelFiles, template_kwargs: dict[str, Any], max_seq_len: int
    ) -> None:
        from rl.models.rendering import Renderer
        from rl.rollout.runner import EnvRunner, recording

        self._runner = EnvRunner(envs)
        self._policies = functools.partial(recording, Renderer(model, template_kwargs), max_seq_len)
        self._playing: set[asyncio.Future[list[Rollout]]] = set()
        settle_heap()

    async def run_group(self, request: GroupRequest, route: Route) -> list[Rollout]:
        if self._runner.asks_once(request.env):
            route = dataclasses.replace(route, cohort=request.seed)
        policies = self._policies(functools.partial(self._policy.generate, route=route), request)
        self._playing.add(group := asyncio.ensure_future(self._runner.run_group(request, policies)))
        await asyncio.wait([group])
        self._playing.remove(group)
        return [] if group.cancelled() else group.result()

    async def abandon(self) -> None:
        """Ends the groups being played, which nobody is waiting for any more."""
        for group in self._playing:
            group.cancel()


class GraderActor(_Worker):
    async def start(self, graders: dict[str, dict[str, GraderConfig]], processes: int) -> None:
        from rl.rollout.grading.runner import GraderRunner

        self._grader_runner = GraderRunner(graders, processes, self._log)
        settle_heap()

    async def grade(self, env: str, rollouts: list[Rollout]) -> list[dict[str, Score]]:
        return await self._grader_runner.grade(env, rollouts)
