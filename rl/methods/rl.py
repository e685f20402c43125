"""A source of batches from graded rollouts. In a stage without a learner, they are only recorded."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rl.config.recipe import Recipe
from rl.core.types import Draw, Group
from rl.methods.common.batch_builder import Credited, Crediting
from rl.models.files import ModelFiles
from rl.orchestrator.dispatcher import Harvest, Rollouts
from rl.orchestrator.learner_pool import Learner
from rl.runs.storage.records import episode_record
from rl.trainer.batches import Batch


class RolloutSource(Crediting):
    samples = True

    def __init__(self, recipe: Recipe, rollouts: Rollouts, learner: Learner, model: ModelFiles) -> None:
        super().__init__(recipe, learner, model)
        self._rollouts = rollouts

    async def wait(self) -> None:
        await self._rollouts.wait()

    def state(self) -> dict[str, Any]:
        return self._rollouts.state()

    async def halt(self) -> None:
        await self._rollouts.halt()

    def restore(self, state: dict[str, Any] | None, step: int, passed_over: Mapping[Draw, str]) -> None:
        self._rollouts.restore(state, step, passed_over)

    async def take(self, step: int) -> Batch:
        harvest = self._rollouts.harvest()
        groups = [[Credited(g.draw, a, self._reward(g.draw.env, a, step)) for a in g.graded] for g in harvest.groups]
        batch = await self._batch(groups, step)
        metrics = batch.metrics | self._metrics(harvest, step)
        return Batch(batch.updates, batch.objective, metrics, self._records(harvest, groups, step), harvest.ledger)

    def _records(self, harvest: Harvest, groups: list[list[Credited]], step: int) -> list[dict[str, Any]]:
        advantages = {id(episode.attempt): episode.advantage for group in groups for episode in group}
        outcomes: list[tuple[Group, str | None]] = [*((group, None) for group in harvest.groups), *harvest.dropped]
        return [
            episode_record(
                group.draw,
                index,
                attempt,
                reward=None if attempt.failure else self._reward(group.draw.env, attempt, step),
                advantage=advantages.get(id(attempt)),
                dropped=attempt.failure or reason,
            )
            for group, reason in outcomes
            for index, attempt in enumerate(group.attempts)
        ]

    def _metrics(self, harvest: Harvest, step: int) -> dict[str, Any]:
        played = [a for group in (*harvest.groups, *(group for group, _ in harvest.dropped)) for a in group.attempts]
        staleness = [max(0, step - self._rollouts.oldest_step(group)) for group in harvest.groups]
        return {
            "staleness_max": max(staleness),
            "staleness_mean": fmean(staleness),
            "dropped_groups": len(harvest.dropped),
            "failed_episodes": sum(attempt.failure is not None for attempt in played),
            "groups_running": self._rollouts.scheduler.running,
            "groups_ready": self._rollouts.scheduler.ready,
            "engine_idle_s": harvest.engine_idle_s,
            "held_s": harvest.held_s,
        }
