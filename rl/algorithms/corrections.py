"""Corrections for stale samples. Each returns a weight for every token's loss, shape [sequences, tokens].

With a correction, `old_logprobs` are the learner's own at the start of the step. The loss then bounds the
update, and the correction accounts for the distance from there back to the policy that sampled.
"""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from rl.algorithms.losses import ratio
from rl.core.api import Tokens

Level = Literal["token", "sequence"]


def decoupled(tokens: Tokens, *, level: Level = "token") -> Tensor:
    """The plain importance weight, of each token or of its whole sequence."""
    if level == "token":
        return ratio(tokens.old_logprobs, tokens.sampling_logprobs)
    whole = ratio(tokens.old_logprobs.sum(dim=1), tokens.sampling_logprobs.sum(dim=1))
    return whole[:, None].expand_as(tokens.mask)


def truncated(tokens: Tokens, *, high: PositiveFloat = 2.0, level: Level = "token") -> Tensor:
    """The importance weight, up to a cap."""
    return decoupled(tokens, level=level).clamp(max=high)


def masked(tokens: Tokens, *, low: NonNegativeFloat = 0.5, high: PositiveFloat = 2.0, level: Level = "token") -> Tensor:
    """The importance weight, and zero outside a range."""
    weights = decoupled(tokens, level=level)
    return torch.where((low <= weights) & (weights <= high), weights, 0.0)
