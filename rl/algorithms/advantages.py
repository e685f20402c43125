"""Advantages. Each takes one group's rewards, shape [episodes], unless it also takes a critic's values."""

import itertools
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

Share = Annotated[float, Field(ge=0, le=1)]


def centred(rewards: Tensor) -> Tensor:
    """Each reward above the group's mean."""
    # Equal rewards leave rounding residue, which Adam would scale up to a full step.
    tied = rewards.max() - rewards.min() <= 1e-12 * rewards.abs().max()
    return torch.zeros_like(rewards) if tied else rewards - rewards.mean()


def standardised(rewards: Tensor, *, epsilon: float = 1e-4) -> Tensor:
    """Centred rewards over the group's sample deviation."""
    return centred(rewards) / (rewards.std() + epsilon) if len(rewards) > 1 else centred(rewards)


def leave_one_out(rewards: Tensor) -> Tensor:
    """Each reward above the mean of the others."""
    return centred(rewards) * len(rewards) / max(1, len(rewards) - 1)


def gae(rewards: Tensor, values: Tensor, *, gamma: Share = 1.0, lam: Share = 0.95) -> Tensor:
    """Generalised advantage estimation. Shapes: [tokens], the sampled tokens of one episode."""
    errors = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    backwards = itertools.accumulate(errors.flip(0).tolist(), lambda later, error: error + gamma * lam * later)
    return values.new_tensor(list(backwards)).flip(0)
