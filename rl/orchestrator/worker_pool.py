"""Turning a task into a graded group, on whichever workers and engines are there."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rl.core.concurrency import cancel, together
from rl.core.errors import RunError
from rl.core.groups import Reference, RolloutGroup
from rl.core.types import Draw, Episode, Rollout, Task
from rl.engine.failover import Route
from rl.engine.router import Router
from rl.orchestrator.call_journal import CallJournal
from rl.orchestrator.engine_pool import EnginePool
from rl.orchestrator.episode_store import EpisodeStore
from rl.orchestrator.runtime.actor import Actor, ObjectLost
from rl.orchestrator.supervisor import Supervisor
from rl.orchestrator.worker_registry import WorkerRegistry, WorkerSpec
from rl.rollout.grading.failures import FailureLog
from rl.rollout.grading.outages import OutageWaiter, Scores
from rl.rollout.runner import GroupRequest

T = TypeVar("T")

# Episodes and graders have deadlines inside their workers. This much more, and the worker is stuck.
_GRACE_S = 60
_GROUPS_PER_GRADER = 256
_PREFIX_CHARACTERS = 1024
_TRIES = 3


class _WorkerLost(Exception):
    """A worker died or failed while it had the group."""


class WorkerPool:
    """Routes each group to an environment worker, an engine and a grader worker, and tries again if one is lost."""

    def __init__(
        self,
        supervisor: Supervisor,
        spec: WorkerSpec,
        engines: EnginePool,
        store: EpisodeStore,
        failures: FailureLog,
        warn: Callable[[str], None],
        journal: CallJournal | None = None,
    ) -> None:
        self.registry, self.journal = WorkerRegistry(supervisor, spec, engines), journal
        if journal:
            self.registry.share_writer(store)
        self.on_graded: Callable[[str, Scores], None] = lambda env, scores: None
        self.grading = 0
        """How many groups are with graders, or wait for one."""
        self.store, self.failures = store, failures
        self._supervisor, self._spec, self._engines = supervisor, spec, engines
        self._outage_waiter = OutageWaiter(spec.grading.outage_s, warn)
        self._router, self._engine_router = Router(), engines.router
        self._idle_s, self._counted = 0.0, time.monotonic()
        self._grading = asyncio.Semaphore(_GROUPS_PER_GRADER * spec.grading.workers)
        self._queued_s = 0.0
        self._suspect = asyncio.Lock()

    async def start(self) -> None:
        await together([self.registry.start(), self.store.start()])

    async def run(self, request: GroupRequest, version: int, draw: Draw | None = None) -> RolloutGroup:
        """Plays and grades one group, on `version` or later ones. Without a draw, it is not for training."""
        is_trained = draw is not None
        if not (is_trained and self._supervisor.runtime.placement.of("learner")):
            request = dataclasses.replace(request, sampling=request.sampling.untrained())
        draw = draw or Draw(request.env, request.task.id, 0)
        play = functools.partial(self._play, request, version, draw, is_trained)
        try:
            group = await self._persist(play, lambda played: self._spec.deterministic or _any_error(played))
        except _WorkerLost as error:
            return _lost(draw, request.task, request.episodes, error)
        return await self.graded(group, is_trained)

    async def graded(self, group: RolloutGroup, is_trained: bool = True) -> RolloutGroup:
        try:
            scores = await self._scores(group, is_trained)
        except _WorkerLost as error:
            return _lost(group.draw, group.task, len(group.rollouts), error)
        for rollout, named in zip(group.rollouts, scores, strict=True):
            rollout.scores = named
        self.failures.record(group.draw.env, group.rollouts)
        return group

    async def _scores(self, group: RolloutGroup, is_trained: bool) -> Scores:
        env, rollouts = group.draw.env, group.rollouts

        async def once() -> Scores:
            scores = await self._persist(lambda: self._grade(group, is_trained), _any_fault)
            self.on_graded(env, [named for rollout, named in zip(rollouts, scores, strict=True) if not rollout.error])
            return scores

        self.grading += 1
        try:
            with self._supervisor.timeline.span("grading", env):
                return await self._outage_waiter.graded(once)
        finally:
            self.grading -= 1

    async def _persist(self, work: Callable[[], Awaitable[T]], is_spoilt: Callable[[T], bool]) -> T:
        """Also repeats work that went wrong while an engine was away, which is no fault of the reply's."""
        losses = 0
        for _ in range(_TRIES - 1):
            before = self._supervisor.engines_lost
            try:
                result = await work()
            except _WorkerLost:  # The supervisor reports it.
                losses += 1
                continue
            if not (is_spoilt(result) and await self._supervisor.engine_was_away(before)):
                return result
        return await (self._apart(work) if losses == _TRIES - 1 else work())

    async def _apart(self, work: Callable[[], Awaitable[T]]) -> T:
        """Suspects begin their last tries one at a time, so that a group which kills workers takes no other with it."""
        async with self._suspect:
            task = asyncio.ensure_future(work())
            try:
                await asyncio.wait([task], timeout=_GRACE_S)
            except asyncio.CancelledError:
                await cancel([task])
                raise
        return await task

    @contextmanager
    def _worker(self, role: str, episodes: int) -> Iterator[Actor]:
        """The least busy one. If a call to it fails, it is replaced."""
        with self._assigned(self._router, self.registry.ready[role], episodes) as name:
            worker = self.registry.ready[role][name]
            try:
                yield worker
            except RunError as error:
                self.registry.dismiss(role, worker, error)
                raise _WorkerLost(error) from error

    async def _play(self, request: GroupRequest, version: int, draw: Draw, is_trained: bool) -> RolloutGroup:
        # Each attempt gets a file of its own, which begins with what the one before it had finished.
        journalled = await self.journal.open(draw) if self.journal and is_trained else ()
        versions = self._engines.versions
        await self._supervisor.background.until(
            lambda: (
                self.registry.ready["env"] and self.registry.has_frozen and any(v >= version for v in versions.values())
            )
        )
        newest = max(versions.values())
        engines = (name for name, held in versions.items() if held == newest)
        timeout_s = self._spec.envs[request.env].timeout_s + _GRACE_S
        # The opening of a prompt is what groups have in common, such as a system prompt or a long document.
        prefix = request.env, str(request.task.messages[:1])[:_PREFIX_CHARACTERS]
        with (
            self._assigned(self._engine_router, engines, request.episodes, prefix) as engine,
            self._supervisor.timeline.span("sampling", f"{request.env} on {engine.partition('/')[0]}"),
            self._worker("env", request.episodes) as worker,
        ):
            route = Route(engine, version, request.seed)
            handle, (size, rollouts) = await worker.call_storing(
                "run_group", request, route, is_trained, *journalled, timeout_s=timeout_s
            )
        try:
            episodes = await self.store.secure(Reference(handle, size))
        except ObjectLost as error:
            raise _WorkerLost(error) from error
        if self.journal:
            await self.journal.act_on_faults(rollouts)
        return RolloutGroup(draw, request.task, episodes, rollouts)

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
        self._idle_s += (self._counted - before) * max(0.0, 1 - self._engine_router.busy / max(1, self._engines.count))

    def take_idle_s(self) -> float:
        """How long the average engine has had no group to play, since this was last asked."""
        self._count_idle()
        idle_s, self._idle_s = self._idle_s, 0.0
        return idle_s

    async def _grade(self, group: RolloutGroup, is_trained: bool) -> Scores:
        """Also gives each rollout the tokens that its spans cover."""
        env, rollouts = group.draw.env, group.rollouts
        # At worst every call that is queued here stalls, as do its retry and its control.
        worst_s = (3 * len(rollouts) + 1) * sum(grader.traits.timeout_s for grader in self._spec.graders[env].values())
        async with self._grading:
            await self._supervisor.background.until(lambda: self.registry.ready["grader"] and self.registry.has_frozen)
            self._queued_s += worst_s
            try:
                with self._worker("grader", len(rollouts)) as worker:
                    arguments = env, group.task, group.episodes.handle, is_trained
                    scores, spans = await worker.call("grade", *arguments, timeout_s=self._queued_s + _GRACE_S)
            finally:
                self._queued_s -= worst_s
        for index, rollout in enumerate(rollouts):
            rollout.spans = spans[index] if spans else {}
        return scores


def _lost(draw: Draw, task: Task, episodes: int, error: _WorkerLost) -> RolloutGroup:
    """The task itself may be what kills the workers."""
    cause = f"{_TRIES} workers were lost while they had this group. The last: {str(error).splitlines()[0]}"
    return RolloutGroup.of(draw, task, [Rollout(Episode(task), cause, True, lost=True) for _ in range(episodes)])


def _any_error(group: RolloutGroup) -> bool:
    return any(rollout.error for rollout in group.rollouts)


def _any_fault(scores: Scores) -> bool:
    return any(score.error for named in scores for score in named.values())
