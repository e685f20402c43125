"""Held-out evaluation of whatever version the engines hold."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rl.config.env import EnvConfig
from rl.config.recipe import EvalConfig, Recipe
from rl.config.rollout import RolloutConfig
from rl.core.api import asks_once
from rl.core.concurrency import together
from rl.core.errors import RunError
from rl.core.groups import Played, RolloutGroup
from rl.core.types import Draw, Rollout, Task, derive_seed
from rl.engine.protocol import Sampling
from rl.rollout.grading.failures import failure_counts, has_failed
from rl.rollout.grading.rewards import reward_of
from rl.rollout.runner import GroupRequest
from rl.runs.analysis.statistics import interval, pass_at, student_interval
from rl.runs.analysis.summary import behaviour, score_means
from rl.runs.monitoring.timeline import Timeline
from rl.runs.storage.records import episode_record

_EPISODES_PER_ENGINE = 256
_AGENTS_PER_ENGINE = 1024  # They spend most of their time with tools.


Play = Callable[[GroupRequest], Awaitable[list[Rollout]]]
"""Plays and grades one group in this process."""
PlayOnWorkers = Callable[[GroupRequest], Awaitable[RolloutGroup]]


@dataclass
class Evaluation:
    """Lines for `evals.jsonl`, and for `eval_episodes/`."""

    rows: list[dict[str, Any]]
    episodes: list[dict[str, Any]]
    groups: list[RolloutGroup] = field(default_factory=list)
    """If the episodes are in the object store. `episodes` then has only the start of each one's line, in this order."""


@dataclass(frozen=True)
class EvalSpec:
    """The parts of a recipe that decide a held-out score."""

    envs: dict[str, EnvConfig]
    config: EvalConfig
    rollout: RolloutConfig
    max_failure_rate: float
    steps: int
    seed: int

    @classmethod
    def of(cls, recipe: Recipe) -> "EvalSpec":
        return cls(recipe.envs, recipe.eval, recipe.rollout, recipe.grading.max_failure_rate, recipe.steps, recipe.seed)

    @property
    def sampling(self) -> Sampling:
        """Greedy for one sample a task. For several, the temperature of training."""
        config, temperature = self.config, self.config.temperature
        if temperature is None:
            temperature = 0.0 if config.samples == 1 else self.rollout.temperature_schedule.value
        limit = config.max_new_tokens or self.rollout.max_new_tokens
        return Sampling(limit, temperature, config.top_p, config.top_k, tuple(self.rollout.stop))


async def evaluate(spec: EvalSpec, held_out: dict[str, list[Task]], play: Play | PlayOnWorkers) -> Evaluation:
    samples, sampling = spec.config.samples, spec.sampling

    async def play_task(env: str, task: Task, slots: asyncio.Semaphore) -> list[Rollout] | RolloutGroup:
        Timeline.is_drawn.set(False)
        # The same seeds at every step, so that differences come from the weights.
        seed = derive_seed(spec.seed, "eval", env, task.id)
        async with slots:
            return await play(GroupRequest(env, task, samples, sampling, seed))

    result = Evaluation([], [])
    for env, tasks in held_out.items():
        at_once = _EPISODES_PER_ENGINE if asks_once(spec.envs[env].plugin.load()) else _AGENTS_PER_ENGINE
        slots = asyncio.Semaphore(max(1, at_once * spec.rollout.engines // samples))
        played = await together(play_task(env, task, slots) for task in tasks)
        result.groups += [group for group in played if isinstance(group, RolloutGroup)]
        groups: list[Sequence[Played]] = [g.rollouts if isinstance(g, RolloutGroup) else g for g in played]
        # Annealed weights count at their final values, so that scores of different steps can be compared.
        graders = spec.envs[env].graders
        rewards = [[reward_of(rollout, graders, spec.steps, spec.steps) for rollout in group] for group in groups]
        result.rows.append(_summarise(spec, env, groups, rewards))
        result.episodes += [
            episode_record(Draw(env, task.id, 0), index, rollout, reward=values[index])
            for task, group, values in zip(tasks, groups, rewards, strict=True)
            for index, rollout in enumerate(group)
        ]
    return result


def _summarise(
    spec: EvalSpec, env: str, groups: list[Sequence[Played]], rewards: list[list[float | None]]
) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in group]
    failures = [rollout.failure for rollout in rollouts if rollout.failure]
    if len(failures) > spec.max_failure_rate * len(rollouts):
        raise RunError(
            f"{len(failures)} of {len(rollouts)} held-out episodes of envs.{env} got no reward, "
            f"most often because {max(set(failures), key=failures.count)}\n"
            "Correct that, and repeat the command."
        )
    by_task = [known for values in rewards if (known := [value for value in values if value is not None])]
    means, samples = [fmean(values) for values in by_task], spec.config.samples
    low, high = interval(means)
    row = {
        "env": env,
        "score": fmean(means),
        "n": len(means),
        "ci_low": low,
        "ci_high": high,
        "samples": samples,
    }
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}) if samples > 1 else ():
        passes = [(len(values), sum(value >= spec.config.pass_score for value in values)) for values in by_task]
        chances = [pass_at(k, *counts) for counts in passes]
        row |= {f"pass@{k}": fmean(chances), f"pass@{k}_ci": interval(chances)}
    lengths = [fmean(rollout.tokens for rollout in group) for group in groups]
    return row | {
        "failed": sum(map(has_failed, rollouts)),
        "unscored": len(failures),
        **failure_counts(rollouts),
        **behaviour(rollouts),
        "mean_tokens": fmean(lengths),
        "mean_tokens_ci": student_interval(lengths, lowest=0.0) if len(lengths) > 1 else None,
        "truncated": fmean(rollout.truncated for rollout in rollouts),
        **score_means(rollouts),
    }
