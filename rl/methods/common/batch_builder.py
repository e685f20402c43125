"""From episodes with rewards to a step's updates, wherever the episodes came from."""

import copy
import functools
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from rl.algorithms import credit, fields
from rl.algorithms.advantages import centred
from rl.algorithms.group_credit import credit_group, require_same_fields
from rl.algorithms.objective import PolicyObjective
from rl.config.section import Schedule
from rl.core.api import Group, takes_group
from rl.core.concurrency import in_thread
from rl.core.groups import Reference, RolloutGroup, RolloutSummary, TokenSpan, unpack
from rl.core.stored_sequences import Moments, StoredSequence, attach_fields
from rl.core.types import Draw, Rollout, Task, derive_seed
from rl.learner.share import Derive
from rl.orchestrator.episode_store import EpisodeStore
from rl.orchestrator.learner_pool import LearnerPool, Update
from rl.rollout.grading.rewards import passes_gates, reward_of
from rl.runs.analysis.summary import behaviour, score_means
from rl.trainer.batches import Batch
from rl.trainer.prepared import Prepared


@dataclass
class RewardedRollout:
    """An episode that has a reward."""

    draw: Draw
    rollout: RolloutSummary
    sequence: StoredSequence
    reward: float
    task: Task
    advantage: float | None = None

    @classmethod
    def of(cls, group: RolloutGroup, index: int, reward: float) -> "RewardedRollout":
        rollout = group.rollouts[index]
        sequence = StoredSequence(group.episodes, index, rollout.tokens, rollout.cost)
        return cls(group.draw, rollout, sequence, reward, group.task)


class BatchBuilder:
    """Turns rewards into advantages, and episodes into the sequences of each update. Sources of batches extend it."""

    def __init__(self, prepared: Prepared, learner: LearnerPool, store: EpisodeStore | None = None) -> None:
        """Without a `store`, the episodes must be in this process."""
        recipe = prepared.recipe
        self._algorithm, self._rollout, self._graders = recipe.algorithm, recipe.rollout, recipe.graders
        self._run_steps, self._seed = recipe.steps, recipe.seed
        self._learner, self._trains = learner, prepared.has_learner
        advantage = recipe.algorithm.advantage.plugin
        self._advantage, self._takes_group = advantage.build(), takes_group(advantage.load())
        self._episode_store = store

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
        updates: list[Update] = [keep(credit.weigh(minibatch, algorithm.normalise, limit)) for minibatch in minibatches]
        metrics = _metrics(groups) if groups else {}
        return Batch(updates, objective, metrics | self._settings(objective))

    def _settings(self, objective: PolicyObjective) -> dict[str, Any]:
        """For the step's metrics: the values in effect of what a schedule may change."""
        settings: dict[str, Any] = {"kl_weight": objective.kl, "entropy_weight": objective.entropy}
        if not self._rollout.temperature_schedule.is_constant:
            settings["temperature"] = objective.temperature
        for config in filter(None, (self._algorithm.loss, self._algorithm.correction)):
            values = {name: schedule.at(*objective.progress) for name, schedule in config.schedules.items()}
            settings[f"{config.kind}_options"] = values
        return {name: value for name, value in settings.items() if value}

    async def _credit(self, groups: list[list[RewardedRollout]], step: int) -> None:
        if self._algorithm.critic:
            await self._credit_with_critic(groups, step)
        elif self._takes_group:
            await self._credit_whole_groups(groups, step)
        else:
            self._credit_within_groups(groups, step)

    def _temperature(self, step: int) -> float:
        """A stale sample may be of an earlier one. The importance ratio covers that, as it covers older weights."""
        return self._rollout.temperature_schedule.at(step, self._run_steps)

    def _objective(self, step: int) -> PolicyObjective:
        algorithm, steps = self._algorithm, self._run_steps
        return PolicyObjective(
            algorithm.loss.plugin_at(step, steps),
            self._temperature(step),
            algorithm.correction.plugin_at(step, steps) if algorithm.correction else None,
            algorithm.kl.at(step, steps),
            algorithm.entropy.at(step, steps),
            algorithm.critic,
            critic_only=algorithm.critic is not None and step < algorithm.critic.warmup,
            progress=(step, steps),
        )

    def _reward(self, env: str, rollout: RolloutSummary, step: int) -> float:
        reward = reward_of(rollout, self._graders[env], step, self._run_steps)
        assert reward is not None
        if overlong := self._algorithm.overlong:
            share = credit.overlong_share(rollout.longest_reply, self._rollout.max_new_tokens, overlong)
            reward -= share * Schedule.of(overlong.penalty).at(step, self._run_steps)
        return reward

    def _credit_within_groups(self, groups: list[list[RewardedRollout]], step: int) -> None:
        for group in groups:
            advantages = credit.advantages_of(self._advantage, [episode.reward for episode in group])
            for episode, advantage in zip(group, advantages.tolist(), strict=True):
                episode.advantage = episode.sequence.advantage = advantage
            self._credit_spans(group, step, self._advantage)

    def _credit_spans(self, group: list[RewardedRollout], step: int, advantage: credit.Advantage) -> None:
        for name, weight in self._weights(group[0], step).items():
            spans = [(episode.sequence, span) for episode in group for span in self._spans(episode, name)]
            if spans:
                credit.credit_spans(spans, weight, advantage)

    async def _credit_whole_groups(self, groups: list[list[RewardedRollout]], step: int) -> None:
        """The only case in which episodes pass through the driver, one group at a time."""
        credited = []
        for group in groups:
            lengths = [episode.rollout.tokens for episode in group]
            own = await in_thread(credit_group, self._advantage, await self._as_seen(group), lengths)
            self._credit_spans(group, step, centred)
            for episode, columns in zip(group, own, strict=True):
                if episode.rollout.tokens:
                    columns["advantages"] += episode.sequence.given_advantages()
                    figures = {"advantages": Moments.of(columns["advantages"])}
                    attach_fields([episode.sequence], Reference(columns), [figures])
                    episode.advantage = episode.sequence.advantages.mean
            credited += own
        require_same_fields(credited)

    async def _as_seen(self, group: list[RewardedRollout]) -> Group:
        stored: dict[int, list[Rollout]] = {}
        for episode in group:  # They have one reference, except that each reply to live traffic has its own.
            reference = episode.sequence.group
            if reference.key not in stored:
                packed = await self._episode_store.fetch(reference) if self._episode_store else reference.handle
                stored[reference.key] = await in_thread(unpack, packed, episode.task)
        episodes = [stored[episode.sequence.group.key][episode.sequence.index].episode for episode in group]
        rewards = torch.tensor([episode.reward for episode in group], dtype=torch.float64)
        return Group(group[0].task, episodes, rewards, copy.deepcopy([episode.rollout.scores for episode in group]))

    def _weights(self, episode: RewardedRollout, step: int) -> dict[str, float]:
        graders = self._graders[episode.draw.env]
        return {name: grader.weight.at(step, self._run_steps) for name, grader in graders.items()}

    def _spans(self, episode: RewardedRollout, grader: str) -> list[TokenSpan]:
        """Behind a closed gate, they earn nothing."""
        spans = episode.rollout.spans.get(grader)
        return spans if spans and passes_gates(episode.rollout, self._graders[episode.draw.env]) else []

    async def _credit_with_critic(self, groups: list[list[RewardedRollout]], step: int) -> None:
        episodes = [episode for group in groups for episode in group if episode.rollout.tokens]
        advantage = self._algorithm.advantage.plugin
        derives: list[Derive] = []
        for episode in episodes:
            weights = self._weights(episode, step).items()
            spans = [s._replace(value=weight * s.value) for name, weight in weights for s in self._spans(episode, name)]
            derives.append(functools.partial(fields.with_critic, advantage, episode.reward, spans))
        await self._learner.derive_fields([e.sequence for e in episodes], derives, self._temperature(step))
        for episode in episodes:
            episode.advantage = episode.sequence.advantages.mean

    async def _score(self, sequences: list[StoredSequence], objective: PolicyObjective) -> None:
        """Adds the log-probabilities that the objective cannot get from its own forward pass."""
        moves = self._algorithm.minibatches * self._algorithm.epochs > 1
        wanted = {
            "old_logprobs": objective.correction and moves and not objective.critic,
            "reference_logprobs": objective.needs_reference,
        }
        for field in (field for field, needed in wanted.items() if needed and sequences):
            derives: list[Derive] = [functools.partial(fields.logprobs_as, field)] * len(sequences)
            await self._learner.derive_fields(sequences, derives, objective.temperature, field == "reference_logprobs")


def is_tied(group: list[RewardedRollout]) -> bool:
    return len({episode.reward for episode in group}) == 1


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
            "truncated": fmean(episode.rollout.truncated for episode in own),
            **behaviour([episode.rollout for episode in own]),
            **score_means(episode.rollout for episode in own),
        }
        for env, own in by_env.items()
    }
    tokens = sum(rollout.tokens for rollout in graded)
    surprise = sum(rollout.surprise for rollout in graded)
    return {
        "reward": fmean(episode.reward for episode in episodes),
        "episodes": len(graded),
        "completion_tokens": tokens,
        "sampled_entropy": surprise / tokens if tokens else None,
        "inflight_episodes": sum(len(rollout.versions) > 1 for rollout in graded),
        "truncated": fmean(rollout.truncated for rollout in graded),
        "tied_groups": sum(map(is_tied, groups)),
        "reply_faults": sum(any(score.error for score in rollout.scores.values()) for rollout in graded),
        "envs": envs,
    }
