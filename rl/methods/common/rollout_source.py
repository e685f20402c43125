"""A source of batches from graded rollouts. In a stage without a learner, they are only recorded."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from rl.core.concurrency import in_thread
from rl.core.groups import RolloutGroup, RolloutSummary
from rl.core.types import Draw
from rl.methods.common.batch_builder import BatchBuilder, RewardedRollout, is_tied
from rl.orchestrator.dispatcher import DispatchConfig, Dispatcher, RolloutBatch
from rl.orchestrator.learner_pool import LearnerPool
from rl.rollout.grading.failures import failure_counts
from rl.rollout.spans import SpanLocator
from rl.runs.storage.records import episode_record, rollout_from_json
from rl.trainer.actors import RunActors
from rl.trainer.batches import Batch
from rl.trainer.prepared import Prepared


def new_dispatcher(prepared: Prepared, actors: RunActors) -> Dispatcher:
    recipe = prepared.recipe
    assert actors.engines and actors.workers
    config = DispatchConfig(
        recipe.envs, recipe.algorithm, recipe.rollout, recipe.grading.max_failure_rate, recipe.steps, recipe.seed
    )
    workers, background = actors.workers, actors.supervisor.background
    return Dispatcher(config, prepared.train, actors.steps_of, actors.engines, workers, background, workers.journal)


class RolloutSource(BatchBuilder):
    """See `BatchSource` and `SavesFiles`."""

    samples = True

    def __init__(self, prepared: Prepared, dispatcher: Dispatcher, learner: LearnerPool) -> None:
        super().__init__(prepared, learner, dispatcher.store)
        self._dispatcher, self._tasks, self._model = dispatcher, prepared.train, prepared.model

    def queues(self) -> dict[str, int]:
        return {"running": self._dispatcher.scheduler.running, "ready": self._dispatcher.scheduler.ready}

    async def wait(self) -> None:
        await self._dispatcher.wait()

    def state(self) -> dict[str, Any]:
        return self._dispatcher.state()

    async def save(self, state: dict[str, Any], folder: Path) -> dict[str, Any]:
        return state | {"groups": await self._dispatcher.store.save(state["groups"], folder)}

    async def load(self, saved: dict[str, Any], folder: Path) -> dict[str, Any]:
        if "groups" in saved:
            groups = await self._dispatcher.store.load(saved["groups"], folder, self._tasks)
        else:
            groups = await in_thread(self._inline_groups, saved)
        return {"ledger": saved["ledger"], "staleness": saved.get("staleness"), "groups": groups}

    def _inline_groups(self, saved: dict[str, Any]) -> list[RolloutGroup]:
        """Earlier releases wrote the episodes into the state itself."""
        groups, locator = [], SpanLocator(self._model)
        for row, reason in [*((row, None) for row in saved["ready"]), *saved["dropped"]]:
            draw = Draw(*row["draw"])
            task = self._tasks[draw.env][draw.task]
            rollouts = [rollout_from_json(attempt, task) for attempt in row["attempts"]]
            group = RolloutGroup.of(draw, task, rollouts)
            group.dropped = reason
            for summary, spans in zip(group.rollouts, locator.locate(rollouts), strict=True):
                summary.spans = spans
            groups.append(group)
        return groups

    async def halt(self) -> None:
        await self._dispatcher.halt()

    def restore(self, state: dict[str, Any] | None, step: int, passed_over: Mapping[Draw, str]) -> None:
        self._dispatcher.restore(state, step, passed_over)

    async def take(self, step: int) -> Batch:
        sampled = self._dispatcher.take_batch()
        groups = [
            [
                RewardedRollout.of(group, index, self._reward(group.draw.env, rollout, step))
                for index, rollout in enumerate(group.rollouts)
                if rollout.failure is None
            ]
            for group in sampled.groups
        ]
        for episode in itertools.chain.from_iterable(groups):
            episode.sequence.staleness = self._dispatcher.staleness_of(episode.rollout.versions, step)
        batch = await self._batch(groups, step)
        batch.on_trained = self._dispatcher.steer
        batch.metrics |= self._metrics(sampled, groups, step)
        batch.groups, batch.ledger = [*sampled.groups, *sampled.dropped], sampled.ledger
        batch.episodes = self._records(batch.groups, groups, step)
        return batch

    def _records(
        self, played: list[RolloutGroup], trained: list[list[RewardedRollout]], step: int
    ) -> list[dict[str, Any]]:
        credited = {id(episode.rollout): episode for group in trained for episode in group}
        records = []
        for group in played:
            for index, rollout in enumerate(group.rollouts):
                episode, failure = credited.get(id(rollout)), rollout.failure
                if episode:
                    outcome = {"reward": episode.reward, "advantage": episode.advantage}
                else:
                    reward = None if failure else self._reward(group.draw.env, rollout, step)
                    outcome = {"reward": reward, "advantage": None}
                records.append(episode_record(group.draw, index, rollout, **outcome, dropped=failure or group.dropped))
        return records

    def _metrics(self, sampled: RolloutBatch, trained: list[list[RewardedRollout]], step: int) -> dict[str, Any]:
        played = [rollout for group in (*sampled.groups, *sampled.dropped) for rollout in group.rollouts]
        staleness = [max(0, step - self._dispatcher.oldest_step(group)) for group in sampled.groups]
        return {
            "staleness_max": max(staleness),
            "staleness_mean": fmean(staleness),
            "staleness_bound": self._dispatcher.scheduler.max_staleness,
            "dropped_groups": len(sampled.dropped),
            "tied_share": _tied_shares(sampled, trained),
            "played_episodes": len(played),
            "failed_episodes": sum(rollout.failure is not None for rollout in played),
            **failure_counts(played),
            "groups_running": self._dispatcher.scheduler.running,
            "groups_ready": self._dispatcher.scheduler.ready,
            "engine_idle_s": sampled.engine_idle_s,
            "held_s": sampled.held_s,
            **(_replay_counts(played) if self._dispatcher.journal else {}),
        }


def _tied_shares(sampled: RolloutBatch, trained: list[list[RewardedRollout]]) -> dict[str, float]:
    """By environment. Those that `algorithm.refill` replaced count too: no other dropped group has a reward."""
    ties: dict[str, list[bool]] = defaultdict(list)
    for group in trained:
        ties[group[0].draw.env].append(is_tied(group))
    for dropped in sampled.dropped:
        if dropped.graded:
            ties[dropped.draw.env].append(True)
    return {env: fmean(own) for env, own in ties.items()}


def _replay_counts(played: list[RolloutSummary]) -> dict[str, int]:
    replayed = [rollout.replayed for rollout in played if rollout.replayed]
    return {
        "replayed_calls": sum(own.calls for own in replayed),
        "replayed_tokens": sum(own.tokens for own in replayed),
        "fresh_starts": sum(own.fresh_start for own in replayed),
    }
