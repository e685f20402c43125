"""Keeping the engines supplied with tasks, and the learner with batches, as the scheduler allows."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rl.config.algorithm import AlgorithmConfig
from rl.config.env import CurriculumConfig, EnvConfig
from rl.config.rollout import RolloutConfig
from rl.core.concurrency import cancel
from rl.core.errors import RunError, UserError
from rl.core.groups import RolloutGroup
from rl.core.types import Draw, derive_seed
from rl.data.curriculum import TieFilter
from rl.data.mixture import Mixture
from rl.data.own_curriculum import OwnCurriculum
from rl.data.tasks import TaskSet
from rl.engine.protocol import Sampling
from rl.orchestrator.background import BackgroundTasks
from rl.orchestrator.call_journal import CallJournal
from rl.orchestrator.engine_pool import EnginePool
from rl.orchestrator.ledger import Ledger
from rl.orchestrator.scheduler import Scheduler
from rl.orchestrator.staleness import StalenessController
from rl.orchestrator.worker_pool import WorkerPool
from rl.rollout.grading.rewards import FailureBudget, reward_of
from rl.rollout.runner import GroupRequest

_GRACE_S = 2.0
# An untrained model may need many tries to write a reply that its grader can read.
_HOPELESS_EPISODES = 512


@dataclass
class RolloutBatch:
    """A step's groups, and those dropped since the step before."""

    groups: list[RolloutGroup]
    dropped: list[RolloutGroup]
    ledger: list[dict[str, Any]]
    engine_idle_s: float = 0.0
    held_s: float = 0.0
    """How long enough groups were ready, but a slow one that had fallen due kept them from training."""


@dataclass(frozen=True)
class DispatchConfig:
    """The parts of a recipe that decide which groups are played."""

    envs: dict[str, EnvConfig]
    algorithm: AlgorithmConfig
    rollout: RolloutConfig
    max_failure_rate: float
    steps: int
    seed: int

    def main_grader(self, env: str) -> str:
        return self.algorithm.main_grader(self.envs[env])


class Dispatcher:
    """Draws tasks, has the workers play them, and holds the graded groups until a step takes them."""

    _ready: dict[Draw, RolloutGroup]
    _dropped: list[RolloutGroup]
    _batch: list[Draw] | None
    _held_since: float | None
    _awaited: int | None  # The version that some engines are still fetching.
    _admitted: int | None
    _leading: int  # The newest version that was ever admitted. `_admitted` falls back if its engine is lost.

    def __init__(
        self,
        config: DispatchConfig,
        tasks: Mapping[str, TaskSet],
        steps_of: Mapping[int, int],
        engines: EnginePool,
        workers: WorkerPool,
        background: BackgroundTasks,
        journal: CallJournal | None = None,
    ) -> None:
        """`steps_of` maps each version to the step behind it."""
        self._config, self._tasks, self._steps_of = config, tasks, steps_of
        self._engines, self._workers, self._background = engines, workers, background
        self.store, self.journal = workers.store, journal
        self._playing: set[asyncio.Task[None]] = set()
        self.restore(None, 0, {})
        engines.on_update = self._admit_when_level

    def _newest(self) -> tuple[int, bool]:
        """The latest version that an engine holds, and whether they all do."""
        versions = self._engines.versions.values()
        return max(versions), min(versions) == max(versions) and len(versions) == self._engines.count

    def _admit_when_level(self) -> None:
        """The first engine to load a version would get all of its work, so the others have a little time to follow."""
        if not self._engines.versions:
            return
        version, level = self._newest()
        if level or self._admitted == version:
            self._admit(version)
        elif self._awaited != version:
            self._awaited = version
            self._background.spawn(self._admit_without_laggards(version))

    async def _admit_without_laggards(self, version: int) -> None:
        await asyncio.sleep(max(_GRACE_S, self._engines.update_s))
        if self._awaited == version:
            self._awaited = None
            if self._engines.versions and version == self._newest()[0]:
                self._admit(version)

    def _admit(self, version: int) -> None:
        policy_step, self._admitted = self._steps_of[version], version
        self._leading = max(self._leading, version)
        weights = self._env_weights(policy_step)
        while self.scheduler.room(policy_step):
            try:
                draw = self._ledger.draw(weights, policy_step)
            except UserError as error:  # This runs in an engine's task, which would take it for that engine's fault.
                self._background.fail(error)
                return
            reason = self._passed_over.get(draw) or (self.journal and self.journal.why_dropped(draw))
            if reason:
                self._dropped.append(RolloutGroup.of(draw, self._tasks[draw.env][draw.task], []))
                self._dropped[-1].dropped = reason
                continue
            self._start(draw, policy_step)
            self._playing.add(task := self._background.spawn(self._play(draw, version)))
            task.add_done_callback(self._playing.discard)
        if self.journal:
            self._background.notify()  # Groups may have been waiting for these weights.

    def _start(self, draw: Draw, policy_step: int) -> None:
        """A replayed group is as old as its oldest token. Episodes that began too early for that start afresh."""
        oldest_step = policy_step
        if self.journal:
            oldest_step = next(
                filter(self.scheduler.has_place, self.journal.first_steps(draw, policy_step)), policy_step
            )
            self.journal.begin(draw, policy_step, oldest_step)
        self.scheduler.start(draw, policy_step, oldest_step)

    def _env_weights(self, step: int) -> dict[str, float]:
        """The checks allow every weight to reach 0 only so late that few groups remain. Those keep the last mix."""
        while True:
            weights = {name: self._config.envs[name].weight.at(step, self._config.steps) for name in self._tasks}
            if step <= 0 or any(weights.values()):
                return weights
            step -= 1

    async def _play(self, draw: Draw, version: int) -> None:
        task, seed = self._tasks[draw.env][draw.task], derive_seed(self._config.seed, *draw)
        step = self._steps_of[version]
        if self.journal:
            await self._background.until(lambda: not self._must_wait(draw))
            version = self._leading
            self.scheduler.hasten(draw, self._steps_of[version])
            step = self.journal.begin_sampling(draw, self._steps_of[version])
        sampling = Sampling.for_training(self._config.rollout, step, self._config.steps)
        request = GroupRequest(draw.env, task, self._config.algorithm.group_size, sampling, seed)
        group = await self._workers.run(request, version, draw)
        self._failures.record(draw.env, group.rollouts)
        algorithm = self._config.algorithm
        whole_run = self._config.steps * algorithm.groups_per_step * algorithm.group_size
        self._workers.failures.require_some_worked(draw.env, after=min(_HOPELESS_EPISODES, whole_run))
        if reason := self._reason_to_drop(group):
            group.dropped = reason
            await self.store.set_aside(group)
            if self.journal:
                await self.journal.drop(draw, reason)
            self._dropped.append(group)
            self._require_progress(reason)
            self.scheduler.drop(draw)
            self._admit_when_level()
        else:
            self._ready[draw] = group
            self.scheduler.finish(draw, self.oldest_step(group))

    def _must_wait(self, draw: Draw) -> bool:
        return self.journal is not None and self.journal.must_wait(draw, self._steps_of[self._leading])

    def _reason_to_drop(self, group: RolloutGroup) -> str | None:
        if not group.graded:
            return group.rollouts[0].failure
        if self._config.algorithm.refill:
            grader = self._config.main_grader(group.draw.env)
            if len(scores := {rollout.scores[grader].value for rollout in group.graded}) == 1:
                return f"no signal: every episode scored {scores.pop():g} on {grader}"
        return None

    def _require_progress(self, reason: str) -> None:
        algorithm, rollout = self._config.algorithm, self._config.rollout
        ahead = algorithm.groups_per_step * (rollout.most_staleness + 1)
        played = sum(bool(group.rollouts) for group in self._dropped)
        if algorithm.refill and played > algorithm.refill.max_batches * ahead:
            raise RunError(
                f"{played} groups were dropped without filling one batch. The last had {reason}.\n"
                "The tasks are too hard or too easy for this model. Change them, or raise algorithm.group_size "
                "or algorithm.refill.max_batches."
            )

    def oldest_step(self, group: RolloutGroup) -> int:
        """The step behind the group's oldest token. A group without tokens is never stale."""
        versions = {version for rollout in group.graded for version in rollout.versions}
        return min((self._steps_of[version] for version in versions), default=self.scheduler.taken)

    def staleness_of(self, versions: Iterable[int], step: int) -> dict[int, int]:
        return {version: max(0, step - self._steps_of[version]) for version in versions}

    async def wait(self) -> None:
        """Returns when `take_batch` has a batch. Safe to cancel."""

        def batch_ready() -> bool:
            self._batch = self._batch or self._next_batch()
            if self.scheduler.ready >= self._config.algorithm.groups_per_step and not self._batch:
                self._held_since = self._held_since or time.monotonic()
            return self._batch is not None

        await self._background.until(batch_ready)

    def _next_batch(self) -> list[Draw] | None:
        """After going back, the undone steps get the batches that they had, for as long as those can be made."""
        wanted = self.journal.history.next_batch if self.journal else None
        if not (self.journal and wanted):
            return self.scheduler.take()
        batch = self.scheduler.take_exactly(wanted)
        if batch:
            return batch
        admits_more = self._admitted is None or self._steps_of[self._leading] < self.scheduler.taken
        if admits_more or not all(map(self._must_wait, self.scheduler.running_groups)):
            return None
        self.journal.stop_retracing()
        self._background.notify()
        return self.scheduler.take()

    def take_batch(self) -> RolloutBatch:
        assert self._batch is not None
        groups, dropped = [self._ready.pop(draw) for draw in sorted(self._batch)], self._dropped
        self._batch, self._dropped = None, []
        if self.journal:
            self.journal.advance(groups, dropped)
            self._background.notify()  # If that ended the retracing, no group has to wait any more.
        for group in (*groups, *dropped):
            self._tell_curriculum(group)
        lines = [self._ledger.close(group.draw, group.dropped) for group in (*groups, *dropped)]
        held_s, self._held_since = time.monotonic() - self._held_since if self._held_since else 0.0, None
        return RolloutBatch(groups, dropped, lines, self._workers.take_idle_s(), held_s)

    def _tell_curriculum(self, group: RolloutGroup) -> None:
        config, env = self._config, group.draw.env
        if grader := config.main_grader(env):
            self._tie_filter.record(group.draw, (rollout.scores[grader].value for rollout in group.graded))
        if env in self._curricula and group.graded:
            step, graders = self.scheduler.taken - 1, config.envs[env].graders
            rewards = [reward_of(rollout, graders, step, config.steps) or 0.0 for rollout in group.graded]
            self._curricula[env].record(group.task, rewards)

    def steer(self, metrics: dict[str, Any]) -> None:
        """Under `max_staleness: auto`, sets the bound from a trained step's metrics."""
        if self._controller and metrics.get("drift") is not None:
            self._controller.observe(metrics["drift"], metrics["staleness_mean"])
            self.scheduler.max_staleness = self._controller.bound

    def state(self) -> dict[str, Any]:
        """Its `groups` are not JSON yet: `EpisodeStore.save` writes them."""
        return {
            "ledger": self._ledger.state(),
            "staleness": self._controller.state() if self._controller else None,
            "groups": [*self._ready.values(), *self._dropped],
        }

    async def halt(self) -> None:
        """Gives up the groups being played. `restore` must follow."""
        await cancel(self._playing)

    def restore(self, state: dict[str, Any] | None, step: int, passed_over: Mapping[Draw, str]) -> None:
        """Graded groups that still fit are kept. Every other open draw is played again. No state is the run's start."""
        config, algorithm = self._config, self._config.algorithm
        self._controller = self._new_controller(state.get("staleness") if state else None)
        bound = self._controller.bound if self._controller else config.rollout.most_staleness
        self.scheduler: Scheduler[Draw] = Scheduler(algorithm.groups_per_step, bound, config.steps, step)
        self._ledger = Ledger(self._new_mixture())
        window = max(32, 2 * algorithm.groups_per_step * algorithm.group_size)
        self._failures = FailureBudget(config.max_failure_rate, window)
        self._passed_over = passed_over
        self._ready, self._dropped = {}, []
        self._batch = self._held_since = self._awaited = self._admitted = None
        self._leading = -1
        if state is not None:
            self._restore_draws(state)
        if self.journal:
            self.journal.announce(finished={*self._ready, *(group.draw for group in self._dropped)})

    def _restore_draws(self, state: dict[str, Any]) -> None:
        self._ledger.restore(state["ledger"])
        groups = list(filter(self._has_todays_graders, state["groups"]))
        self._dropped = [group for group in groups if group.dropped]
        for group in self._dropped:
            self._ledger.claim(group.draw)
        for group in sorted((group for group in groups if not group.dropped), key=self.oldest_step):
            if self.scheduler.room(oldest := self.oldest_step(group)) and group.draw not in self._passed_over:
                self._ledger.claim(group.draw)
                self._ready[group.draw] = group
                self.scheduler.start(group.draw, oldest)
                self.scheduler.finish(group.draw, oldest)

    def _new_controller(self, state: dict[str, Any] | None) -> StalenessController | None:
        rollout = self._config.rollout
        if rollout.max_staleness != "auto":
            return None
        controller = StalenessController(rollout.max_drift, rollout.staleness_ceiling)
        if state:
            controller.restore(state)
        return controller

    def _new_mixture(self) -> Mixture:
        floors, seed = {}, self._config.seed
        self._curricula: dict[str, OwnCurriculum] = {}
        for name, tasks in self._tasks.items():
            curriculum = self._config.envs[name].curriculum
            if isinstance(curriculum, CurriculumConfig):
                floors[name] = curriculum.floor
            elif curriculum:
                self._curricula[name] = OwnCurriculum(curriculum.plugin, name, tasks, seed)
        self._tie_filter = TieFilter(floors, seed)
        ids = {name: tasks.ids for name, tasks in self._tasks.items()}
        return Mixture(ids, seed, self._tie_filter, self._curricula)

    def _has_todays_graders(self, group: RolloutGroup) -> bool:
        """Not if a grader was added, removed or renamed since it was saved."""
        graders = self._config.envs[group.draw.env].graders
        return all(
            rollout.scores.keys() == graders.keys()
            for rollout in group.rollouts
            if rollout.scores or not rollout.failure
        )
