"""On-policy distillation: RL in which each token's advantage is how much likelier the teacher finds it."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from statistics import fmean

from rl.config.recipe import Recipe
from rl.config.stage import DistillConfig
from rl.core.errors import RunError
from rl.core.sequences import Sequence
from rl.core.types import Rollout, Task, derive_seed
from rl.engine.protocol import Sampling
from rl.methods.common.batch_builder import RewardedRollout
from rl.methods.rl import RolloutSource
from rl.orchestrator.engine_pool import EnginePool
from rl.orchestrator.learner_pool import LearnerPool
from rl.orchestrator.runtime.actor import together
from rl.rollout.runner import GroupRequest
from rl.runs.analysis.statistics import student_interval
from rl.trainer.batches import Batch
from rl.trainer.evaluation import Evaluation
from rl.trainer.loop import learners_turn


async def _teachers_lead(sequences: list[Sequence], learner: LearnerPool, temperature: float) -> None:
    """Adds the field `lead`. Its negative mean over samples estimates the KL from student to teacher."""
    for sequence, outputs in zip(sequences, await learner.score(sequences, temperature, reference=True), strict=True):
        sequence.fill("lead", outputs["logprobs"] - sequence.fields["sampling_logprobs"])


class DistillationSource(RolloutSource):
    _kl: float | None = None

    async def take(self, step: int) -> Batch:
        self._kl = None
        batch = await super().take(step)
        return dataclasses.replace(batch, metrics=batch.metrics | {"teacher_kl": self._kl})

    async def _credit(self, groups: list[list[RewardedRollout]], step: int) -> None:
        stage = self._recipe.stage
        assert isinstance(stage, DistillConfig)
        await super()._credit(groups, step)
        episodes = [episode for group in groups for episode in group if episode.rollout.tokens]
        sequences = [episode.sequence for episode in episodes]
        await _teachers_lead(sequences, self._learner, self._recipe.rollout.temperature)
        for episode, sequence in zip(episodes, sequences, strict=True):
            sequence.fill("advantages", sequence.fields["lead"] + stage.reward_weight * sequence.fields["advantages"])
            episode.advantage = float(sequence.fields["advantages"].mean())
        self._kl = -sum(float(sequence.fields["lead"].sum()) for sequence in sequences) / sum(map(len, sequences))


async def held_out_divergence(
    recipe: Recipe,
    held_out: Mapping[str, list[Task]],
    play: Callable[[GroupRequest], Awaitable[list[Rollout]]],
    learner: LearnerPool,
    engines: EnginePool | None,
) -> Evaluation:
    """On the student's own samples. Higher scores are better everywhere, so the score is the negative."""
    rollout = recipe.rollout
    sampling = Sampling(rollout.max_new_tokens, rollout.temperature, stop=tuple(rollout.stop))
    groups = await together(
        play(GroupRequest(env, task, 1, sampling, derive_seed(recipe.seed, "kl", env, task.id)))
        for env, tasks in held_out.items()
        for task in tasks
    )
    if not (sequences := [Sequence.of_calls(played.trained_calls) for (played,) in groups if played.tokens]):
        raise RunError(f"No held-out episode has any tokens. The first: {groups[0][0].error}\nCorrect that.")
    async with learners_turn(learner, engines):
        await _teachers_lead(sequences, learner, rollout.temperature)
    means = [float(sequence.fields["lead"].mean()) for sequence in sequences]
    low, high = student_interval(means)
    row = {"env": recipe.stage_name, "score": fmean(means), "n": len(means), "ci_low": low, "ci_high": high}
    return Evaluation([row | {"samples": 1, "failed": len(groups) - len(means), "kl": -fmean(means)}], [])
