"""A source of batches from graded rollouts. In a stage without a learner, they are only recorded."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rl.core.types import Draw, RolloutGroup
from rl.methods.common.batch_builder import BatchBuilder, RewardedRollout
from rl.orchestrator.dispatcher import DispatchConfig, Dispatcher, RolloutBatch
from rl.orchestrator.learner_pool import LearnerPool
from rl.rollout.grading.failures import failure_counts
from rl.runs.storage.records import episode_record
from rl.trainer.actors import RunActors
from rl.trainer.batches import Batch
from rl.trainer.prepared import Prepared


def new_dispatcher(prepared: Prepared, actors: RunActors) -> Dispatcher:
    recipe = prepared.recipe
    assert actors.engines and actors.workers
    config = DispatchConfig(
        recipe.envs, recipe.algorithm, recipe.rollout, recipe.grading.max_failure_rate, recipe.steps, recipe.seed
    )
    background = actors.supervisor.background
    return Dispatcher(config, prepared.train, actors.steps_of, actors.engines, actors.workers, background)


class RolloutSource(BatchBuilder):
    """See `BatchSource`."""

    samples = True

    def __init__(self, prepared: Prepared, dispatcher: Dispatcher, learner: LearnerPool) -> None:
        super().__init__(prepared, learner)
        self._dispatcher = dispatcher

    def queues(self) -> dict[str, int]:
        return {"running": self._dispatcher.scheduler.running, "ready": self._dispatcher.scheduler.ready}

    async def wait(self) -> None:
        await self._dispatcher.wait()

    def state(self) -> dict[str, Any]:
        return self._dispatcher.state()

    async def halt(self) -> None:
        await self._dispatcher.halt()

    def restore(self, state: dict[str, Any] | None, step: int, passed_over: Mapping[Draw, str]) -> None:
        self._dispatcher.restore(state, step, passed_over)

    async def take(self, step: int) -> Batch:
        sampled = self._dispatcher.take_batch()
        groups = [
            [
                RewardedRollout(group.draw, rollout, self._reward(group.draw.env, rollout, step))
                for rollout in group.graded
            ]
            for group in sampled.groups
        ]
        batch = await self._batch(groups, step)
        metrics = batch.metrics | self._metrics(sampled, step)
        return Batch(batch.updates, batch.objective, metrics, self._records(sampled, groups, step), sampled.ledger)

    def _records(self, sampled: RolloutBatch, groups: list[list[RewardedRollout]], step: int) -> list[dict[str, Any]]:
        advantages = {id(episode.rollout): episode.advantage for group in groups for episode in group}
        outcomes: list[tuple[RolloutGroup, str | None]] = [
            *((group, None) for group in sampled.groups),
            *sampled.dropped,
        ]
        return [
            episode_record(
                group.draw,
                index,
                rollout,
                reward=None if rollout.failure else self._reward(group.draw.env, rollout, step),
                advantage=advantages.get(id(rollout)),
                dropped=rollout.failure or reason,
            )
            for group, reason in outcomes
            for index, rollout in enumerate(group.rollouts)
        ]

    def _metrics(self, sampled: RolloutBatch, step: int) -> dict[str, Any]:
        groups = [*sampled.groups, *(group for group, _ in sampled.dropped)]
        played = [rollout for group in groups for rollout in group.rollouts]
        staleness = [max(0, step - self._dispatcher.oldest_step(group)) for group in sampled.groups]
        return {
            "staleness_max": max(staleness),
            "staleness_mean": fmean(staleness),
            "dropped_groups": len(sampled.dropped),
            "failed_episodes": sum(rollout.failure is not None for rollout in played),
            **failure_counts(played),
            "groups_running": self._dispatcher.scheduler.running,
            "groups_ready": self._dispatcher.scheduler.ready,
            "engine_idle_s": sampled.engine_idle_s,
            "held_s": sampled.held_s,
        }
