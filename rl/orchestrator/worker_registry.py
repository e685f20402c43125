"""The actors that play and grade, and those of frozen models: starting them, and telling them of the engines."""

import asyncio
import functools
import uuid
from dataclasses import dataclass

from rl.config.chat import ChatConfig
from rl.config.env import EnvConfig
from rl.config.grader import GraderConfig
from rl.config.recipe import FrozenConfig, GradingConfig
from rl.core.concurrency import together
from rl.core.errors import RunError
from rl.models.files import ModelFiles
from rl.orchestrator.engine_pool import EnginePool, start_engine
from rl.orchestrator.episode_store import EpisodeStore
from rl.orchestrator.runtime.actor import START_TIMEOUT_S, Actor
from rl.orchestrator.supervisor import Supervisor
from rl.rollout.frozen import frozen_spec


@dataclass(frozen=True)
class WorkerSpec:
    """What environment and grader workers run."""

    envs: dict[str, EnvConfig]
    graders: dict[str, dict[str, GraderConfig]]
    frozen: dict[str, FrozenConfig]
    grading: GradingConfig
    model: ModelFiles
    chat: ChatConfig
    max_seq_len: int
    deterministic: bool = False


class WorkerRegistry:
    """Keeps the workers running, and knows which of them can take a group."""

    def __init__(self, supervisor: Supervisor, spec: WorkerSpec, engines: EnginePool) -> None:
        self.ready: dict[str, dict[str, Actor]] = {"env": {}, "grader": {}}
        """By role and name, the workers that are up, and know of every engine in service."""
        self._supervisor, self._background, self._placement = (
            supervisor,
            supervisor.background,
            supervisor.runtime.placement,
        )
        self._spec, self._engines = spec, engines
        self._frozen: dict[str, dict[str, Actor]] = {name: {} for name, config in spec.frozen.items() if not config.url}
        self._owners: dict[str, str] = {}
        self._news: dict[str, asyncio.Event] = {}
        self._up: dict[str, Actor] = {}
        self._store: EpisodeStore | None = None
        engines.on_membership = lambda: self._spread_news("env")

    def share_writer(self, store: EpisodeStore) -> None:
        """From now on environment workers are told of each writer, to which they send the calls that they journal."""
        self._store = store
        store.on_new_writer = lambda: self._spread_news("env")

    async def start(self) -> None:
        spec, keep = self._spec, self._supervisor.keep
        arguments = {
            "env": (spec.envs, spec.model, spec.chat, spec.max_seq_len),
            "grader": (spec.graders, spec.grading.processes, spec.model),
        }
        workers = [*self._placement.of("env"), *self._placement.of("grader")]
        for actor_spec in workers:
            start = functools.partial(self._start_worker, arguments[actor_spec.role])
            keep(actor_spec, start, functools.partial(self._serve_worker, actor_spec.role))
        for name, actor_spec in zip(self._frozen, self._placement.of("frozen"), strict=True):
            keep(actor_spec, functools.partial(self._start_frozen, name), functools.partial(self._serve_frozen, name))
        await self._background.until(lambda: len(self._up) == len(workers) and self.has_frozen)

    @property
    def has_frozen(self) -> bool:
        return all(self._frozen.values())

    def dismiss(self, role: str, actor: Actor, error: RunError) -> None:
        if self.ready[role].get(actor.name) is actor:
            del self.ready[role][actor.name]
        self._supervisor.condemn(actor, error)

    async def abandon_groups(self) -> None:
        envs = [actor for name, actor in self._up.items() if name.startswith("env")]
        await together(self._supervisor.tell(actor, "abandon") for actor in envs)

    def _spread_news(self, *roles: str) -> None:
        for role in roles:
            self.ready[role].clear()
            for actor_spec in self._placement.specs:
                if actor_spec.role == role and actor_spec.name in self._news:
                    self._news[actor_spec.name].set()

    async def _start_worker(self, arguments: tuple[object, ...], actor: Actor) -> None:
        self._owners[actor.name] = owner = f"{uuid.uuid4().hex[:8]}-"
        await actor.call("start", self._spec.frozen, owner, *arguments, timeout_s=START_TIMEOUT_S)

    async def _serve_worker(self, role: str, actor: Actor) -> None:
        news = self._news[actor.name] = asyncio.Event()
        self._up[actor.name] = actor
        try:
            while True:
                news.clear()
                engines = self._engines.in_service if role == "env" else {}
                writer = self._store.writer if self._store and role == "env" else None
                await actor.call("connect", engines, self._frozen, writer, timeout_s=START_TIMEOUT_S)
                if not news.is_set():
                    self.ready[role][actor.name] = actor
                    self._background.notify()
                    await news.wait()
        finally:
            del self._up[actor.name]
            self.ready[role].pop(actor.name, None)
            frozen = [engine for engines in self._frozen.values() for engine in engines.values()]
            for engine in () if self._background.closing else (*self._engines.actors, *frozen):
                self._background.spawn(self._supervisor.tell(engine, "forget", self._owners[actor.name]))

    async def _start_frozen(self, name: str, actor: Actor) -> None:
        placement = self._placement
        spec = await asyncio.to_thread(
            frozen_spec, self._spec.frozen[name], placement.backend, placement.device, placement.dtype
        )
        await start_engine(self._supervisor, actor, spec)

    async def _serve_frozen(self, name: str, actor: Actor) -> None:
        try:
            self._frozen[name] = {uuid.uuid4().hex: actor}
            self._spread_news("env", "grader")
            await asyncio.Future()
        finally:
            self._frozen[name] = {}
            self._spread_news("env", "grader")
