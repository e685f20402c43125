"""Held-out evaluation of whatever version the engines hold."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rl.config.recipe import Recipe
from rl.core.api import asks_once
from rl.core.errors import RunError
from rl.core.types import Draw, Rollout, Task, derive_seed
from rl.engine.protocol import Sampling
from rl.orchestrator.runtime.actor import together
from rl.rollout.grading.rewards import reward_of
from rl.rollout.runner import GroupRequest
from rl.runs.analysis.statistics import interval, pass_at, student_interval
from rl.runs.analysis.summary import score_means
from rl.runs.monitoring.timeline import Timeline
from rl.runs.storage.records import episode_record

_EPISODES_PER_ENGINE = 256
_AGENTS_PER_ENGINE = 1024  # They spend most of their time with tools.


@dataclass
class Evaluation:
    rows: list[dict[str, Any]]
    episodes: list[dict[str, Any]]


def eval_sampling(recipe: Recipe) -> Sampling:
    """Greedy for one sample a task. For several, the temperature of training."""
    config, rollout = recipe.eval, recipe.rollout
    default = 0.0 if config.samples == 1 else rollout.temperature
    temperature = default if config.temperature is None else config.temperature
    limit = config.max_new_tokens or rollout.max_new_tokens
    return Sampling(limit, temperature, config.top_p, config.top_k, tuple(rollout.stop))


async def evaluate(
    recipe: Recipe, held_out: dict[str, list[Task]], play: Callable[[GroupRequest], Awaitable[list[Rollout]]]
) -> Evaluation:
    samples, sampling = recipe.eval.samples, eval_sampling(recipe)

    async def rollouts(env: str, task: Task, slots: asyncio.Semaphore) -> list[Rollout]:
        Timeline.is_drawn.set(False)
        async with slots:
            # The same seeds at every step, so that differences come from the weights.
            return await play(
                GroupRequest(env, task, samples, sampling, derive_seed(recipe.seed, "eval", env, task.id))
            )

    result = Evaluation([], [])
    for env, tasks in held_out.items():
        at_once = _EPISODES_PER_ENGINE if asks_once(recipe.envs[env].plugin.load()) else _AGENTS_PER_ENGINE
        slots = asyncio.Semaphore(max(1, at_once * recipe.rollout.engines // samples))
        groups = await together(rollouts(env, task, slots) for task in tasks)
        # Annealed weights count at their final values, so that scores of different steps can be compared.
        graders = recipe.envs[env].graders
        rewards = [[reward_of(rollout, graders, recipe.steps, recipe.steps) for rollout in group] for group in groups]
        result.rows.append(_summarise(recipe, env, groups, rewards))
        result.episodes += [
            episode_record(Draw(env, task.id, 0), index, rollout, reward=values[index])
            for task, group, values in zip(tasks, groups, rewards, strict=True)
            for index, rollout in enumerate(group)
        ]
    return result


def _summarise(
    recipe: Recipe, env: str, groups: list[list[Rollout]], rewards: list[list[float | None]]
) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in group]
    failures = [rollout.failure for rollout in rollouts if rollout.failure]
    if len(failures) > recipe.grading.max_failure_rate * len(rollouts):
        raise RunError(
            f"{len(failures)} of {len(rollouts)} held-out episodes of envs.{env} got no reward, "
            f"most often because {max(set(failures), key=failures.count)}\n"
            "Correct that, and repeat the command. In training, the run's logs folder has the tracebacks."
        )
    by_task = [known for values in rewards if (known := [value for value in values if value is not None])]
    means, samples = [fmean(values) for values in by_task], recipe.eval.samples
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
        passes = [(len(values), sum(value >= recipe.eval.pass_score for value in values)) for values in by_task]
        chances = [pass_at(k, *counts) for counts in passes]
        row |= {f"pass@{k}": fmean(chances), f"pass@{k}_ci": interval(chances)}
    lengths = [fmean(rollout.tokens for rollout in group) for group in groups]
    return row | {
        "failed": len(failures),
        "mean_tokens": fmean(lengths),
        "mean_tokens_ci": student_interval(lengths) if len(lengths) > 1 else None,
        "truncated": fmean(rollout.episode.truncated for rollout in rollouts),
        **score_means(rollouts),
    }
