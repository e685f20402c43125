"""Policy losses. Each returns a loss for every token, shape [sequences, tokens]."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from rl.core.api import Tokens, loss

# Keeps a ratio finite in float32, so that a clipped token's gradient is zero and not NaN.
_MAX_LOG_RATIO = 20.0


def ratio(logprobs: Tensor, reference: Tensor) -> Tensor:
    return (logprobs - reference).clamp(max=_MAX_LOG_RATIO).exp()


@loss(zero_without_advantage=True)
def clipped(tokens: Tokens, *, clip_low: NonNegativeFloat = 0.2, clip_high: NonNegativeFloat = 0.2) -> Tensor:
    """PPO's pessimistic bound on each token's ratio."""
    r, advantages = ratio(tokens.logprobs, tokens.old_logprobs), tokens.advantages
    return -torch.minimum(r * advantages, r.clamp(1 - clip_low, 1 + clip_high) * advantages)
