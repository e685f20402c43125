"""Environment and grader workers: turning a task into a graded group."""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

from rl.config.schema import Recipe
from rl.core.model import ModelFiles
from rl.core.types import Attempt
from rl.engine.router import Router
from rl.grading.outages import Patience, Scores
from rl.orchestrator.engines import Engines
from rl.orchestrator.fleet import START_TIMEOUT_S, Fleet
from rl.orchestrator.remote import together
from rl.rollout.frozen import frozen_spec
from rl.rollout.runner import GroupRequest

# Episodes and graders have deadlines inside their workers. This much more, and the worker is stuck.
_GRACE_S = 60
_GROUPS_PER_GRADER = 256
_PREFIX_CHARACTERS = 1024


class Workers:
    def __init__(self, fleet: Fleet, recipe: Recipe, engines: Engines, warn: Callable[[str], None]) -> None:
        self._recipe = recipe
        self._engines = engines
        self._envs = {remote.name: remote for remote in fleet.spawn_all("env")}
        self._graders = {remote.name: remote for remote in fleet.spawn_all("grader")}
        self._frozen = dict(zip(recipe.local_models, fleet.spawn_all("frozen"), strict=True))
        self._plan = fleet.plan
        self._patience = Patience(recipe.grading.outage_s, warn)
        self._router, self._engine_router = Router(), engines.router
        self._idle_s, self._counted = 0.0, time.monotonic()
        self._grading = asyncio.Semaphore(_GROUPS_PER_GRADER * len(self._graders))
        self._queued_s = 0.0

    async def start(self, model: ModelFiles, max_seq_len: int) -> None:
        recipe = self._recipe
        graders = {name: env.graders for name, env in recipe.envs.items()}
        for_envs = (recipe.envs, model, recipe.rollout.chat_template_kwargs, max_seq_len)
        for_graders = (graders, recipe.grading.processes)
        plan, workers = self._plan, [*self._envs.values(), *self._graders.values()]
        specs = {name: frozen_spec(c, plan.backend, plan.device, plan.dtype) for name, c in recipe.local_models.items()}
        await together(
            worker.call("declare", recipe.frozen, self._frozen, timeout_s=START_TIMEOUT_S) for worker in workers
        )
        await together(
            [self._frozen[name].call("start", spec, timeout_s=START_TIMEOUT_S) for name, spec in specs.items()]
            + [worker.call("start", *for_envs, timeout_s=START_TIMEOUT_S) for worker in self._envs.values()]
            + [worker.call("start", *for_graders, timeout_s=START_TIMEOUT_S) for worker in self._graders.values()]
        )
        await together(w.call("connect", self._engines.remotes, timeout_s=_GRACE_S) for w in self._envs.values())

    async def run(self, request: GroupRequest, engines: Iterable[str]) -> list[Attempt]:
        """Plays and grades one group, on one of `engines`."""
        timeout_s = self._recipe.envs[request.env].timeout_s + _GRACE_S
        # The opening of a prompt is what groups have in common, such as a system prompt or a long document.
        prefix = request.env, str(request.task.messages[:1])[:_PREFIX_CHARACTERS]
        with (
            self._assigned(self._engine_router, engines, request.episodes, prefix) as engine,
            self._assigned(self._router, self._envs, request.episodes) as worker,
        ):
            attempts: list[Attempt] = await self._envs[worker].call("run_group", request, engine, timeout_s=timeout_s)
        scores = await self._patience.graded(lambda: self._grade(request.env, attempts))
        for attempt, named in zip(attempts, scores, strict=True):
            attempt.scores = named
        return attempts

    @contextmanager
    def _assigned(self, router: Router, names: Iterable[str], episodes: int, prefix: Hashable = None) -> Iterator[str]:
        self._count_idle()
        name = router.assign(names, episodes, prefix)
        try:
            yield name
        finally:
            self._count_idle()
            router.release(name, episodes, prefix)

    def _count_idle(self) -> None:
        before, self._counted = self._counted, time.monotonic()
        self._idle_s += (self._counted - before) * (1 - self._engine_router.busy / self._recipe.rollout.engines)

    def take_idle_s(self) -> float:
        """How long the average engine has had no group to play, since this was last asked."""
        self._count_idle()
        idle_s, self._idle_s = self._idle_s, 0.0
        return idle_s

    async def _grade(self, env: str, attempts: list[Attempt]) -> Scores:
        # At worst every call that is queued here stalls, as do its retry and its control.
        worst_s = (3 * len(attempts) + 1) * sum(
            grader.traits.timeout_s for grader in self._recipe.envs[env].graders.values()
        )
        async with self._grading:
            self._queued_s += worst_s
            try:
                with self._assigned(self._router, self._graders, len(attempts)) as worker:
                    return await self._graders[worker].call("grade", env, attempts, timeout_s=self._queued_s + _GRACE_S)
            finally:
                self._queued_s -= worst_s
