"""From episodes with rewards to a step's updates, wherever the episodes came from."""

import functools
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rl.algorithms import credit
from rl.algorithms.objective import PolicyObjective
from rl.core.sequences import Sequence
from rl.core.types import Draw, Rollout, derive_seed
from rl.models.rendering import Renderer
from rl.orchestrator.learner_pool import LearnerPool
from rl.rollout.grading.rewards import passes_gates, reward_of
from rl.rollout.spans import target_range
from rl.runs.analysis.summary import score_means
from rl.trainer.batches import Batch
from rl.trainer.prepared import Prepared


@dataclass
class RewardedRollout:
    """An episode that has a reward."""

    draw: Draw
    rollout: Rollout
    reward: float
    advantage: float | None = None

    @functools.cached_property
    def sequence(self) -> Sequence:
        return Sequence.of_calls(self.rollout.trained_calls)


class BatchBuilder:
    """Turns rewards into advantages, and episodes into the sequences of each update. Sources of batches extend it."""

    def __init__(self, prepared: Prepared, learner: LearnerPool) -> None:
        recipe = prepared.recipe
        self._algorithm, self._rollout, self._graders = recipe.algorithm, recipe.rollout, recipe.graders
        self._run_steps, self._seed = recipe.steps, recipe.seed
        self._learner, self._model, self._trains = learner, prepared.model, prepared.has_learner
        self._advantage = recipe.algorithm.advantage.plugin.build()

    async def _batch(self, groups: list[list[RewardedRollout]], step: int) -> Batch:
        algorithm, objective = self._algorithm, self._objective(step)
        trained = groups if self._trains else []
        sequences = [[episode.sequence for episode in group if episode.rollout.tokens] for group in trained]
        keep = credit.with_signal if objective.zero_without_advantage else list
        if flat := [sequence for group in sequences for sequence in group]:
            await self._credit(groups, step)
            if algorithm.whiten:
                credit.whiten(flat)
            await self._score(keep(flat), objective)
        seed, limit = derive_seed(self._seed, "minibatches", step), self._rollout.max_new_tokens
        minibatches = credit.minibatches(sequences, algorithm.minibatches, algorithm.epochs, seed)
        updates = [keep(credit.weigh(minibatch, algorithm.normalise, limit)) for minibatch in minibatches]
        weights = {"kl_weight": objective.kl, "entropy_weight": objective.entropy}
        metrics = _metrics(groups) if groups else {}
        return Batch(updates, objective, metrics | {name: value for name, value in weights.items() if value})

    async def _credit(self, groups: list[list[RewardedRollout]], step: int) -> None:
        if self._algorithm.critic:
            await self._credit_with_critic(groups, step)
        else:
            self._credit_within_groups(groups, step)

    def _objective(self, step: int) -> PolicyObjective:
        algorithm, steps = self._algorithm, self._run_steps
        return PolicyObjective(
            algorithm.loss.plugin,
            self._rollout.temperature,
            algorithm.correction.plugin if algorithm.correction else None,
            algorithm.kl.at(step, steps),
            algorithm.entropy.at(step, steps),
            algorithm.critic,
            critic_only=algorithm.critic is not None and step < algorithm.critic.warmup,
        )

    def _reward(self, env: str, rollout: Rollout, step: int) -> float:
        reward = reward_of(rollout, self._graders[env], step, self._run_steps)
        assert reward is not None
        if overlong := self._algorithm.overlong:
            longest = max((len(call.sampled_ids) for call in rollout.trained_calls), default=0)
            reward += credit.overlong_penalty(longest, self._rollout.max_new_tokens, overlong)
        return reward

    def _credit_within_groups(self, groups: list[list[RewardedRollout]], step: int) -> None:
        for group in groups:
            advantages = credit.advantages_of(self._advantage, [episode.reward for episode in group])
            for episode, advantage in zip(group, advantages.tolist(), strict=True):
                episode.advantage = advantage
                episode.sequence.fill("advantages", advantage)
            for name, weight in self._weights(group[0], step).items():
                if steps := [found for episode in group for found in self._steps(episode, name)]:
                    credit.credit_steps(steps, weight, self._advantage)

    def _weights(self, episode: RewardedRollout, step: int) -> dict[str, float]:
        graders = self._graders[episode.draw.env]
        return {name: grader.weight.at(step, self._run_steps) for name, grader in graders.items()}

    @functools.cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._model)

    def _steps(self, episode: RewardedRollout, grader: str) -> list[credit.Step]:
        """Behind a closed gate, steps earn nothing."""
        rollout, spans = episode.rollout, episode.rollout.scores[grader].spans
        if not spans or not passes_gates(rollout, self._graders[episode.draw.env]):
            return []
        ranges = ((target_range(rollout.episode, span, self._renderer), span.value) for span in spans)
        return [credit.Step(episode.sequence, found.start, found.stop, value) for found, value in ranges if found]

    async def _credit_with_critic(self, groups: list[list[RewardedRollout]], step: int) -> None:
        episodes = [episode for group in groups for episode in group if episode.rollout.tokens]
        scored = await self._learner.score([e.sequence for e in episodes], self._rollout.temperature)
        for episode, outputs in zip(episodes, scored, strict=True):
            episode.sequence.fill("old_logprobs", outputs["logprobs"])
            episode.sequence.fill("old_values", outputs["values"])
            weights = self._weights(episode, step).items()
            steps = [s._replace(value=weight * s.value) for name, weight in weights for s in self._steps(episode, name)]
            credit.credit_with_critic(episode.sequence, episode.reward, self._advantage, steps)
            episode.advantage = float(episode.sequence.fields["advantages"].mean())

    async def _score(self, sequences: list[Sequence], objective: PolicyObjective) -> None:
        """Adds the log-probabilities that the objective cannot get from its own forward pass."""
        moves = self._algorithm.minibatches * self._algorithm.epochs > 1
        wanted = {
            "old_logprobs": objective.correction and moves and not objective.critic,
            "reference_logprobs": objective.kl,
        }
        for field in (field for field, needed in wanted.items() if needed and sequences):
            scored = await self._learner.score(sequences, objective.temperature, field == "reference_logprobs")
            for sequence, outputs in zip(sequences, scored, strict=True):
                sequence.fill(field, outputs["logprobs"])


def _metrics(groups: list[list[RewardedRollout]]) -> dict[str, Any]:
    episodes = [episode for group in groups for episode in group]
    graded = [episode.rollout for episode in episodes]
    by_env: dict[str, list[RewardedRollout]] = {}
    for episode in episodes:
        by_env.setdefault(episode.draw.env, []).append(episode)
    envs = {
        env: {
            "reward": fmean(episode.reward for episode in own),
            "mean_tokens": fmean(episode.rollout.tokens for episode in own),
            "truncated": fmean(episode.rollout.episode.truncated for episode in own),
            **score_means(episode.rollout for episode in own),
        }
        for env, own in by_env.items()
    }
    tokens = sum(rollout.tokens for rollout in graded)
    surprise = -sum(sum(call.logprobs) for rollout in graded for call in rollout.trained_calls)
    return {
        "reward": fmean(episode.reward for episode in episodes),
        "episodes": len(graded),
        "completion_tokens": tokens,
        "sampled_entropy": surprise / tokens if tokens else None,
        "inflight_episodes": sum(len(rollout.versions) > 1 for rollout in graded),
        "truncated": fmean(rollout.episode.truncated for rollout in graded),
        "tied_groups": sum(len({episode.reward for episode in group}) == 1 for group in groups),
        "reply_faults": sum(any(score.error for score in rollout.scores.values()) for rollout in graded),
        "envs": envs,
    }
