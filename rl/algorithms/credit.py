"""From rewards to sequences whose tokens carry an advantage and a share of the loss."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from rl.core.errors import UserError, describe
from rl.core.sequences import Sequence

if TYPE_CHECKING:  # The GPU check uses this module where only torch and transformers are installed.
    from rl.config.algorithm import OverlongConfig
    from rl.core.groups import TokenSpan
    from rl.core.stored_sequences import StoredSequence

S = TypeVar("S", Sequence, "StoredSequence")
Advantage = Callable[..., Tensor]


def advantages_of(advantage: Advantage, *inputs: list[float] | np.ndarray) -> np.ndarray:
    """Calls a plugin on a group's rewards, or on an episode's rewards and values."""
    try:
        result = advantage(*(torch.tensor(values, dtype=torch.float64) for values in inputs))
    except Exception as error:
        wants_group = "'Tensor' object has no attribute" in str(error)
        remedy = (
            "It is given a tensor of rewards. To get the group, add @rl.advantage." if wants_group else "Correct it."
        )
        raise UserError(f"algorithm.advantage failed: {describe(error)}\n{remedy}") from error
    if not isinstance(result, Tensor) or result.shape != (len(inputs[0]),) or not result.isfinite().all():
        raise UserError(
            f"algorithm.advantage returned {result!r} for the rewards {inputs[0]}.\n"
            "It must return a tensor with one finite number for each."
        )
    return result.numpy()


def credit_spans(spans: list[tuple[StoredSequence, TokenSpan]], weight: float, advantage: Advantage) -> None:
    """Compares one grader's spans within a group, as episodes are compared, and adds that to their own tokens."""
    gains = advantages_of(advantage, [span.value for _, span in spans]).tolist()
    for (sequence, span), gain in zip(spans, gains, strict=True):
        sequence.gains += (span._replace(value=weight * gain),)


def whiten(sequences: list[StoredSequence]) -> None:
    """Gives the advantages of all the batch's tokens a mean of 0 and a deviation of 1."""
    means, variances, lows, highs = np.array([sequence.advantages for sequence in sequences]).T
    lengths = [len(sequence) for sequence in sequences]
    mean = float(np.average(means, weights=lengths))
    if lows.min() == highs.max():  # Their mean may be off by a rounding error, which would then be trained on.
        mean = float(lows[0])
    scale = math.sqrt(np.average(variances + (means - mean) ** 2, weights=lengths)) + 1e-4
    for sequence in sequences:
        sequence.whitening = mean, scale


def overlong_share(length: int, limit: int, config: OverlongConfig) -> float:
    """How much of DAPO's penalty applies: none until the last `buffer` tokens of the limit, then linearly more."""
    buffer = min(limit, config.buffer or max(1, limit // 5))
    return min(1.0, max(0.0, (length - (limit - buffer)) / buffer))


def weigh(
    sequences: list[S], normalise: Literal["tokens", "sequences", "constant"] = "tokens", limit: int = 1
) -> list[S]:
    """Gives each token its share of the update's loss. After this, how the update is split cannot matter."""
    tokens, weighed = sum(map(len, sequences)), []
    for sequence in sequences:
        shares = {"tokens": tokens, "sequences": len(sequences) * len(sequence), "constant": len(sequences) * limit}
        weighed.append(sequence.weighted(1 / shares[normalise]))
    return weighed


def minibatches(groups: list[list[S]], count: int, epochs: int, seed: int) -> list[list[S]]:
    """Each epoch divides the episodes evenly. Groups are shuffled whole, so that prompts stay shared."""
    random, batches = np.random.default_rng(seed), []
    for _ in range(epochs):
        order = random.permutation(len(groups)) if count > 1 else range(len(groups))
        episodes = [sequence for index in order for sequence in groups[index]]
        batches += [[episodes[i] for i in part] for part in np.array_split(np.arange(len(episodes)), count)]
    return batches


def with_signal(sequences: list[StoredSequence]) -> list[StoredSequence]:
    """Those in which any token has an advantage other than zero."""
    found = []
    for sequence in sequences:
        zero = sequence.whitening[0] if sequence.whitening else 0.0
        advantages = sequence.advantages
        if advantages.low != zero or advantages.high != zero:
            found.append(sequence)
    return found
