"""The RL stage: a source of batches from graded rollouts."""

from statistics import fmean
from typing import Any

from rl.algorithms.credit import group_advantages, weigh, with_signal
from rl.algorithms.objective import PolicyObjective
from rl.config.schema import Recipe
from rl.core.sequences import Sequence
from rl.core.types import Attempt, Group
from rl.grading.rewards import reward_of
from rl.orchestrator.rollouts import Harvest, Rollouts
from rl.runs.records import episode_record
from rl.stages.loop import Batch
from rl.telemetry.summary import score_means


class RolloutSource:
    def __init__(self, recipe: Recipe, rollouts: Rollouts) -> None:
        self._recipe = recipe
        self._rollouts = rollouts
        self._advantage = recipe.algorithm.advantage.plugin.build()
        self._objective = PolicyObjective(recipe.algorithm.loss.plugin, recipe.rollout.temperature)

    async def wait(self) -> None:
        await self._rollouts.wait()

    def state(self) -> dict[str, Any]:
        return self._rollouts.state()

    def restore(self, state: dict[str, Any], step: int) -> None:
        self._rollouts.restore(state, step)

    async def take(self, step: int) -> Batch:
        harvest = self._rollouts.harvest()
        sequences: list[Sequence] = []
        records: list[dict[str, Any]] = []
        for group in harvest.groups:
            rewards = [self._reward(group, attempt) for attempt in group.attempts]
            advantages = iter(group_advantages([r for r in rewards if r is not None], self._advantage))
            for index, (attempt, reward) in enumerate(zip(group.attempts, rewards, strict=True)):
                advantage = None if reward is None else next(advantages)
                records.append(
                    episode_record(
                        group.draw,
                        index,
                        attempt,
                        reward=reward,
                        advantage=advantage,
                        dropped=attempt.failure,
                    )
                )
                if advantage is not None and attempt.tokens:
                    sequences.append(Sequence.of_calls(attempt.trained_calls))
                    sequences[-1].fill("advantages", advantage)
        records += [
            episode_record(
                group.draw,
                index,
                attempt,
                reward=self._reward(group, attempt),
                advantage=None,
                dropped=reason,
            )
            for group, reason in harvest.dropped
            for index, attempt in enumerate(group.attempts)
        ]
        weigh(sequences)
        update = with_signal(sequences) if self._objective.zero_without_advantage else sequences
        return Batch([update], self._objective, self._metrics(harvest, step), records, harvest.ledger)

    def _reward(self, group: Group, attempt: Attempt) -> float | None:
        return reward_of(attempt, self._recipe.envs[group.draw.env].graders)

    def _metrics(self, harvest: Harvest, step: int) -> dict[str, Any]:
        groups = harvest.groups
        graded = [attempt for group in groups for attempt in group.graded]
        rewards = [[self._reward(group, attempt) or 0.0 for attempt in group.graded] for group in groups]
        played = [a for group in (*groups, *(group for group, _ in harvest.dropped)) for a in group.attempts]
        staleness = [max(0, step - self._rollouts.oldest_step(group)) for group in groups]
        envs = {
            env: {
                "reward": fmean(
                    r for g, values in zip(groups, rewards, strict=True) if g.draw.env == env for r in values
                ),
                **score_means(attempt for group in groups if group.draw.env == env for attempt in group.graded),
            }
            for env in dict.fromkeys(group.draw.env for group in groups)
        }
        return {
            "reward": fmean(reward for values in rewards for reward in values),
            "episodes": len(graded),
            "completion_tokens": sum(attempt.tokens for attempt in graded),
            "staleness_max": max(staleness),
            "staleness_mean": fmean(staleness),
            "inflight_episodes": sum(len(attempt.versions) > 1 for attempt in graded),
            "truncated": fmean(attempt.episode.truncated for attempt in graded),
            "tied_groups": sum(len(set(values)) == 1 for values in rewards),
            "dropped_groups": len(harvest.dropped),
            "failed_episodes": sum(attempt.failure is not None for attempt in played),
            "reply_faults": sum(any(score.error for score in attempt.scores.values()) for attempt in graded),
            "groups_running": self._rollouts.scheduler.running,
            "groups_ready": self._rollouts.scheduler.ready,
            "envs": envs,
        }
