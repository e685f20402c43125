"""Advantages. Each takes one group's rewards, shape [episodes], and returns the same shape."""

import torch
from torch import Tensor


def centred(rewards: Tensor) -> Tensor:
    """Each reward above the group's mean."""
    # Equal rewards leave rounding residue, which Adam would scale up to a full step.
    tied = rewards.max() - rewards.min() <= 1e-12 * rewards.abs().max()
    return torch.zeros_like(rewards) if tied else rewards - rewards.mean()


def standardised(rewards: Tensor, *, epsilon: float = 1e-4) -> Tensor:
    """Centred rewards over the group's sample deviation."""
    return centred(rewards) / (rewards.std() + epsilon) if len(rewards) > 1 else centred(rewards)
