"""The Ray actors: thin shells around plain classes.

Each imports its class only after `_Shell` has set the process up, since torch and vLLM read their
variables on import.
"""

from __future__ import annotations

import faulthandler
import functools
import logging
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray

from rl.orchestrator.remote import Remote, RemoteEngine, settle_heap

if TYPE_CHECKING:
    from rl.config.schema import EnvConfig, FrozenConfig, GraderConfig
    from rl.core.model import ModelFiles
    from rl.core.types import Attempt, Score
    from rl.engine.protocol import EngineSpec, Output, Request, UpdateReport
    from rl.rollout.runner import GroupRequest
    from rl.weights.release import Release


@dataclass(frozen=True)
class Setup:
    log: Path
    secret: bytes = field(repr=False)
    environment: dict[str, str] = field(repr=False)


class _Shell:
    def __init__(self, setup: Setup) -> None:
        os.environ.update(setup.environment)
        self._secret = setup.secret
        self._host = ray.util.get_node_ip_address()
        # On a node that cannot see the run's folder, output stays in Ray's own logs.
        self._log = setup.log if setup.log.parent.is_dir() else None
        if self._log:
            with self._log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
            faulthandler.enable()
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s", force=True)


class EngineActor(_Shell):
    def start(self, spec: EngineSpec) -> str:
        from rl.engine.engine import Engine

        self._engine = Engine(spec, self._secret, self._host)
        settle_heap()
        return self._engine.relay_address()

    def submit(self, client: str, requests: list[Request]) -> None:
        self._engine.submit(client, requests)

    def collect(self, client: str, wait_s: float) -> list[Output]:
        return self._engine.collect(client, wait_s)

    def cancel(self, requests: list[str]) -> None:
        self._engine.cancel(requests)

    def update(self, release: Release, *how: Any) -> UpdateReport:
        return self._engine.update(release, *how)

    def set_asleep(self, asleep: bool) -> None:
        self._engine.set_asleep(asleep)


class LearnerActor(_Shell):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == self._host for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        from rl.learner.rank import LearnerRank

        self._rank = LearnerRank(self._host, self._secret)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._rank, method)(*arguments)


class _Worker(_Shell):
    async def declare(self, models: dict[str, FrozenConfig], engines: dict[str, Remote]) -> None:
        from rl.rollout.frozen import declare

        declare(models, {name: functools.partial(RemoteEngine, engine) for name, engine in engines.items()})


class EnvActor(_Worker):
    async def start(
        self, envs: dict[str, EnvConfig], model: ModelFiles, template_kwargs: dict[str, Any], max_seq_len: int
    ) -> None:
        from rl.engine.client import EngineClient
        from rl.rollout.rendering import Renderer
        from rl.rollout.runner import EnvRunner, recording

        self._runner = EnvRunner(envs)
        self._policies = functools.partial(recording, Renderer(model, template_kwargs), max_seq_len)
        self._clients: dict[str, EngineClient] = {}
        settle_heap()

    async def connect(self, engines: list[Remote]) -> None:
        from rl.engine.client import EngineClient

        self._clients |= {engine.name: EngineClient(RemoteEngine(engine)) for engine in engines}

    async def run_group(self, request: GroupRequest, engine: str) -> list[Attempt]:
        return await self._runner.run_group(request, self._policies(self._clients[engine].generate, request))


class GraderActor(_Worker):
    async def start(self, graders: dict[str, dict[str, GraderConfig]], processes: int) -> None:
        from rl.grading.panel import Panel

        self._panel = Panel(graders, processes, self._log)
        settle_heap()

    async def grade(self, env: str, attempts: list[Attempt]) -> list[dict[str, Score]]:
        return await self._panel.grade(env, attempts)
