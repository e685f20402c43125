"""From rewards to sequences whose tokens carry an advantage and a share of the loss."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl.core.errors import UserError, describe
from rl.core.sequences import Sequence

if TYPE_CHECKING:
    from rl.config.recipe import OverlongConfig

Advantage = Callable[..., Tensor]


def advantages_of(advantage: Advantage, *inputs: list[float] | np.ndarray) -> np.ndarray:
    """Calls a plugin on a group's rewards, or on an episode's rewards and values."""
    try:
        result = advantage(*(torch.tensor(values, dtype=torch.float64) for values in inputs))
    except Exception as error:
        raise UserError(f"algorithm.advantage failed: {describe(error)}\nCorrect it.") from error
    if not isinstance(result, Tensor) or result.shape != (len(inputs[0]),) or not result.isfinite().all():
        raise UserError(
            f"algorithm.advantage returned {result!r} for the rewards {inputs[0]}.\n"
            "It must return a tensor with one finite number for each."
        )
    return result.numpy()


class Step(NamedTuple):
    """A process reward: the targets `start` to `end` of a sequence, and their score."""

    sequence: Sequence
    start: int
    end: int
    value: float


def credit_steps(steps: list[Step], weight: float, advantage: Advantage) -> None:
    """Compares one grader's steps within a group, as episodes are compared, and adds that to their own tokens."""
    for step, gain in zip(steps, advantages_of(advantage, [step.value for step in steps]), strict=True):
        step.sequence.fields["advantages"][step.start : step.end] += weight * gain


def credit_with_critic(sequence: Sequence, reward: float, advantage: Advantage, steps: Iterable[Step] = ()) -> None:
    """Only sampled tokens are steps, and the reward comes with the last of them."""
    rewards, values = np.zeros(len(sequence)), sequence.fields["old_values"]
    rewards[-1] = reward
    for step in steps:
        rewards[step.end - 1] += step.value
    sequence.fill("advantages", advantages_of(advantage, rewards, values))
    sequence.fill("returns", sequence.fields["advantages"] + values)


def whiten(sequences: list[Sequence]) -> None:
    """Gives the advantages of all the batch's tokens a mean of 0 and a deviation of 1."""
    values = np.concatenate([sequence.fields["advantages"] for sequence in sequences]).astype(np.float64)
    mean, scale = values.mean(), values.std() + 1e-4
    for sequence in sequences:
        sequence.fill("advantages", (sequence.fields["advantages"] - mean) / scale if np.ptp(values) else 0.0)


def overlong_penalty(length: int, limit: int, config: "OverlongConfig") -> float:
    """DAPO's: nothing until the last `buffer` tokens of the limit, then linear up to the whole penalty."""
    buffer = min(limit, config.buffer or max(1, limit // 5))
    return -config.penalty * min(1.0, max(0.0, (length - (limit - buffer)) / buffer))


def weigh(
    sequences: list[Sequence], normalise: Literal["tokens", "sequences", "constant"] = "tokens", limit: int = 1
) -> list[Sequence]:
    """Gives each token its share of the update's loss. After this, how the update is split cannot matter."""
    tokens, weighed = sum(map(len, sequences)), []
    for sequence in sequences:
        shares = {"tokens": tokens, "sequences": len(sequences) * len(sequence), "constant": len(sequences) * limit}
        weighed.append(Sequence(sequence.paths, dict(sequence.fields)))
        weighed[-1].fill("weight", 1 / shares[normalise])
    return weighed


def minibatches(groups: list[list[Sequence]], count: int, epochs: int, seed: int) -> list[list[Sequence]]:
    """Each epoch divides the episodes evenly. Groups are shuffled whole, so that prompts stay shared."""
    random, batches = np.random.default_rng(seed), []
    for _ in range(epochs):
        order = random.permutation(len(groups)) if count > 1 else range(len(groups))
        episodes = [sequence for index in order for sequence in groups[index]]
        batches += [[episodes[i] for i in part] for part in np.array_split(np.arange(len(episodes)), count)]
    return batches


def with_signal(sequences: list[Sequence]) -> list[Sequence]:
    return [sequence for sequence in sequences if sequence.fields["advantages"].any()]
