"""The method `distill`: RL in which each token's advantage is how much likelier the teacher finds it."""

import dataclasses
import functools
from statistics import fmean
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat

from rl.algorithms.fields import teachers_lead
from rl.config.recipe import Recipe
from rl.config.section import Schedule
from rl.config.stage import StageConfig
from rl.core.concurrency import together
from rl.core.errors import RunError, UserError
from rl.core.stored_sequences import StoredSequence
from rl.core.types import derive_seed
from rl.engine.protocol import Sampling
from rl.methods.base import Method, Substage
from rl.methods.common.batch_builder import RewardedRollout
from rl.methods.common.hook_checks import try_algorithm
from rl.methods.common.preflight import of_same_vocabulary, preflight, require_training_tasks
from rl.methods.common.rollout_source import RolloutSource, new_dispatcher
from rl.methods.common.row_method import require_own_name
from rl.methods.rejection_sampling import sample_first
from rl.orchestrator.learner_pool import LearnerPool
from rl.rollout.runner import GroupRequest
from rl.runs.analysis.statistics import student_interval
from rl.trainer.actors import RunActors
from rl.trainer.batches import Batch, BatchSource
from rl.trainer.evaluation import Evaluation
from rl.trainer.loop import Evaluator, learners_turn
from rl.trainer.prepared import Prepared


class DistillConfig(StageConfig):
    """The options of `distill`."""

    teacher: str = Field(min_length=1)
    """A hub name, a folder, an earlier stage, or a local entry of `frozen`."""
    mode: Literal["on_policy", "traces"] = "on_policy"
    """With `on_policy`, the teacher scores the student's samples. With `traces`, the student imitates the teacher's
    samples, and the stage also takes the options of `rejection_sampling` and `sft`.
    """
    reward_weight: NonNegativeFloat = 0.0
    """For `on_policy`, how much of the graders' advantage is added."""


class Distillation(Method[DistillConfig]):
    """Teaches the policy a teacher's distribution, on the policy's own samples or on the teacher's traces."""

    Config = DistillConfig
    takes = {"teacher": "policy"}
    needs_graders = False

    @classmethod
    def expand(cls, name: str, keys: dict[str, Any]) -> list[Substage]:
        """From traces, the teacher samples and the policy imitates."""
        if keys.get("mode") != "traces" or "teacher" not in keys:
            return [Substage(name, keys)]
        others = {key: value for key, value in keys.items() if key not in ("teacher", "mode")}
        sampling, training = sample_first(name, others | {"use": "sft"}, f"{name}-traces")
        return [Substage(sampling.name, sampling.keys | {"teacher": keys["teacher"]}, "teacher"), training]

    def adjust(self, recipe: Recipe) -> Recipe:
        require_own_name(self.name, recipe.envs)
        if recipe.algorithm.critic:
            raise UserError(f"stages.{self.name}: distillation has no critic.\nSet its algorithm to grpo.")
        return recipe.replace(
            algorithm=recipe.algorithm.replace(kl=Schedule(value=0), refill=None),
            guard=recipe.guard.replace(collapse="off"),  # Rewards are not what it learns from.
        )

    def prepare(self, recipe: Recipe) -> Prepared:
        prepared, renderer, _ = preflight(recipe)
        key, remedy = f"stages.{self.name}.teacher", "Use a model of the same family, or mode: traces."
        teacher = of_same_vocabulary(key, self.config.teacher, renderer, remedy)
        positions = getattr(teacher.config(), "max_position_embeddings", prepared.max_seq_len)
        if positions < prepared.max_seq_len:
            raise UserError(
                f"{key}: {teacher.name} has only {positions} positions.\nLower rollout.max_seq_len to that."
            )
        prepared.warnings += try_algorithm(recipe.algorithm)
        require_training_tasks(prepared)

        prepared.teacher, prepared.evaluates_on_learner = teacher, True
        if prepared.held_out:
            prepared.scores.append(self.name)
        return prepared

    def batch_source(self, prepared: Prepared, actors: RunActors) -> BatchSource:
        return DistillationSource(prepared, actors, self.config.reward_weight)

    def evaluators(self, prepared: Prepared, actors: RunActors) -> list[Evaluator]:
        evaluators = super().evaluators(prepared, actors)
        if prepared.held_out:
            evaluators.append(functools.partial(self._held_out_divergence, prepared, actors))
        return evaluators

    async def _held_out_divergence(self, prepared: Prepared, actors: RunActors, version: int) -> Evaluation:
        """On the student's own samples. Higher scores are better everywhere, so the score is the negative."""
        assert actors.workers
        config, seed = prepared.recipe.rollout, prepared.recipe.seed
        sampling = Sampling.for_training(config)
        groups = await together(
            actors.workers.run(GroupRequest(env, task, 1, sampling, derive_seed(seed, "kl", env, task.id)), version)
            for env, tasks in prepared.held_out.items()
            for task in tasks
        )
        sequences = [RewardedRollout.of(group, 0, 0.0).sequence for group in groups if group.rollouts[0].tokens]
        if not sequences:
            error = groups[0].rollouts[0].error
            raise RunError(f"No held-out episode has any tokens. The first: {error}\nCorrect that.")
        async with learners_turn(actors.learner, actors.engines):
            means = await _add_teachers_lead(sequences, actors.learner, sampling.temperature)

        low, high = student_interval(means, highest=0.0)  # A sample's estimate can be negative, but no KL is.
        row = {"env": self.name, "score": fmean(means), "n": len(means), "ci_low": low, "ci_high": high}
        return Evaluation([row | {"samples": 1, "failed": len(groups) - len(means), "kl": -fmean(means)}], [])


async def _add_teachers_lead(
    sequences: list[StoredSequence], learner: LearnerPool, temperature: float, reward_weight: float = 0.0
) -> list[float]:
    """Makes the teacher's lead each token's advantage. Returns each sequence's mean lead."""
    derive = functools.partial(teachers_lead, reward_weight)
    figures = await learner.derive_fields(sequences, [derive] * len(sequences), temperature, reference=True)
    return [own["lead"].mean for own in figures]


class DistillationSource(RolloutSource):
    """Adds the teacher's lead to each token's advantage."""

    def __init__(self, prepared: Prepared, actors: RunActors, reward_weight: float) -> None:
        super().__init__(prepared, new_dispatcher(prepared, actors), actors.learner)
        self._reward_weight = reward_weight
        self._kl: float | None = None

    async def take(self, step: int) -> Batch:
        self._kl = None
        batch = await super().take(step)
        return dataclasses.replace(batch, metrics=batch.metrics | {"teacher_kl": self._kl})

    async def _credit(self, groups: list[list[RewardedRollout]], step: int) -> None:
        await super()._credit(groups, step)
        episodes = [episode for group in groups for episode in group if episode.rollout.tokens]
        sequences = [episode.sequence for episode in episodes]
        leads = await _add_teachers_lead(sequences, self._learner, self._temperature(step), self._reward_weight)
        for episode in episodes:
            episode.advantage = episode.sequence.advantages.mean
        self._kl = -fmean(leads, [len(sequence) for sequence in sequences])
