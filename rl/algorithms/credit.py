"""From graded groups to sequences whose tokens carry an advantage and a share of the loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from rl.core.errors import UserError
from rl.core.sequences import Sequence


def group_advantages(rewards: list[float], advantage: Callable[[Tensor], Tensor]) -> list[float]:
    values = advantage(torch.tensor(rewards, dtype=torch.float64))
    if not isinstance(values, Tensor) or values.shape != (len(rewards),) or not values.isfinite().all():
        raise UserError(
            f"algorithm.advantage returned {values!r} for the rewards {rewards}.\n"
            "It must return a tensor with one finite number for each."
        )
    return values.tolist()


def weigh(sequences: list[Sequence]) -> None:
    """Gives each token its share of the update's loss. After this, how the update is split cannot matter."""
    tokens = sum(map(len, sequences))
    for sequence in sequences:
        sequence.fill("weight", 1 / tokens)


def with_signal(sequences: list[Sequence]) -> list[Sequence]:
    return [sequence for sequence in sequences if sequence.fields["advantages"].any()]
