"""The processes that play and grade, and those of frozen models: starting them, and telling them of the engines."""

import asyncio
import functools
import uuid

from rl.config.recipe import Recipe
from rl.core.errors import RunError
from rl.models.files import ModelFiles
from rl.orchestrator.engine_pool import Engines, start_engine
from rl.orchestrator.runtime.actor import Remote, together
from rl.orchestrator.runtime.ray.runtime import START_TIMEOUT_S
from rl.orchestrator.supervisor import Supervisor
from rl.rollout.frozen import frozen_spec


class Crew:
    def __init__(self, supervisor: Supervisor, recipe: Recipe, engines: Engines) -> None:
        self.ready: dict[str, dict[str, Remote]] = {"env": {}, "grader": {}}
        """By role and name, the workers that are up, and know of every engine in service."""
        self._supervisor, self._activity, self._plan = supervisor, supervisor.activity, supervisor.fleet.plan
        self._recipe, self._engines = recipe, engines
        self._frozen: dict[str, dict[str, Remote]] = {name: {} for name in recipe.local_models}
        self._owners: dict[str, str] = {}
        self._news: dict[str, asyncio.Event] = {}
        self._up: dict[str, Remote] = {}
        engines.on_roster = lambda: self._spread_news("env")

    async def start(self, model: ModelFiles, max_seq_len: int) -> None:
        recipe, keep = self._recipe, self._supervisor.keep
        arguments = {
            "env": (recipe.envs, model, recipe.rollout.chat_template_kwargs, max_seq_len),
            "grader": (recipe.graders, recipe.grading.processes),
        }
        seats = [*self._plan.of("env"), *self._plan.of("grader")]
        for seat in seats:
            start = functools.partial(self._start_worker, arguments[seat.role])
            keep(seat, start, functools.partial(self._serve_worker, seat.role))
        for name, seat in zip(self._frozen, self._plan.of("frozen"), strict=True):
            keep(seat, functools.partial(self._start_frozen, name), functools.partial(self._serve_frozen, name))
        await self._activity.until(lambda: len(self._up) == len(seats) and self.has_frozen)

    @property
    def has_frozen(self) -> bool:
        return all(self._frozen.values())

    def dismiss(self, role: str, remote: Remote, error: RunError) -> None:
        if self.ready[role].get(remote.name) is remote:
            del self.ready[role][remote.name]
        self._supervisor.condemn(remote, error)

    async def abandon_groups(self) -> None:
        envs = [remote for name, remote in self._up.items() if name.startswith("env")]
        await together(self._supervisor.tell(remote, "abandon") for remote in envs)

    def _spread_news(self, *roles: str) -> None:
        for role in roles:
            self.ready[role].clear()
            for seat in self._plan.seats:
                if seat.role == role and seat.name in self._news:
                    self._news[seat.name].set()

    async def _start_worker(self, arguments: tuple[object, ...], remote: Remote) -> None:
        self._owners[remote.name] = owner = f"{uuid.uuid4().hex[:8]}-"
        await remote.call("declare", self._recipe.frozen, owner, timeout_s=START_TIMEOUT_S)
        await remote.call("start", *arguments, timeout_s=START_TIMEOUT_S)

    async def _serve_worker(self, role: str, remote: Remote) -> None:
        news = self._news[remote.name] = asyncio.Event()
        self._up[remote.name] = remote
        try:
            while True:
                news.clear()
                engines = self._engines.roster if role == "env" else {}
                await remote.call("connect", engines, self._frozen, timeout_s=START_TIMEOUT_S)
                if not news.is_set():
                    self.ready[role][remote.name] = remote
                    self._activity.notify()
                    await news.wait()
        finally:
            del self._up[remote.name]
            self.ready[role].pop(remote.name, None)
            frozen = [engine for engines in self._frozen.values() for engine in engines.values()]
            for engine in () if self._activity.closing else (*self._engines.remotes, *frozen):
                self._activity.spawn(self._supervisor.tell(engine, "forget", self._owners[remote.name]))

    async def _start_frozen(self, name: str, remote: Remote) -> None:
        plan = self._plan
        spec = await asyncio.to_thread(frozen_spec, self._recipe.frozen[name], plan.backend, plan.device, plan.dtype)
        await start_engine(self._supervisor, remote, spec)

    async def _serve_frozen(self, name: str, remote: Remote) -> None:
        try:
            self._frozen[name] = {uuid.uuid4().hex: remote}
            self._spread_news("env", "grader")
            await asyncio.Future()
        finally:
            self._frozen[name] = {}
            self._spread_news("env", "grader")
