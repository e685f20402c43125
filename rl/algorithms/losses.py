"""Losses. Each returns a loss for every token, shape [sequences, tokens]."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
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


@loss(zero_without_advantage=True)
def gspo(tokens: Tokens, *, clip_low: NonNegativeFloat = 3e-4, clip_high: NonNegativeFloat = 4e-4) -> Tensor:
    """The same bound on each sequence's ratio, the geometric mean of its tokens'."""
    mean = (tokens.logprobs - tokens.old_logprobs).sum(dim=1, keepdim=True) / tokens.mask.sum(dim=1, keepdim=True)
    # The sequence's value with the token's gradient, which is GSPO even when advantages differ by token.
    r, advantages = ratio(tokens.logprobs - tokens.logprobs.detach(), -mean.detach()), tokens.advantages
    return -torch.minimum(r * advantages, r.clamp(1 - clip_low, 1 + clip_high) * advantages)


@loss(zero_without_advantage=True)
def cispo(tokens: Tokens, *, clip_low: NonNegativeFloat = 1.0, clip_high: NonNegativeFloat = 4.0) -> Tensor:
    """Clips the importance weight instead of the update, so every token keeps a gradient."""
    weight = ratio(tokens.logprobs, tokens.old_logprobs).clamp(1 - clip_low, 1 + clip_high).detach()
    return -weight * tokens.advantages * tokens.logprobs


@loss(zero_without_advantage=True)
def probability_masked(
    tokens: Tokens,
    *,
    max_change: NonNegativeFloat = 0.3,
    min_ratio: NonNegativeFloat = 0.8,
    max_ratio: PositiveFloat = 1.3,
) -> Tensor:
    """Bounds each token's importance weight, and stops pushing it once its probability has moved by `max_change`."""
    # A bound on the ratio would silence an unlikely token after a tiny move, and those tokens have most to learn.
    change = tokens.logprobs.exp() - tokens.old_logprobs.exp()
    has_moved = change * tokens.advantages.sign() > max_change
    weight = ratio(tokens.logprobs, tokens.old_logprobs).clamp(max=max_ratio).detach()
    # If the policy has since dropped a good answer, stale samples are the last that hold it, so they must count.
    weight = torch.where(tokens.advantages > 0, weight.clamp(min=min_ratio), weight)
    # This is 1, with the gradient of the log-probability. So the loss reads like that of `clipped`.
    one = ratio(tokens.logprobs, tokens.logprobs.detach())
    return -weight * one * tokens.advantages * ~has_moved


@loss(zero_without_advantage=True)
def sequence_masked(
    tokens: Tokens,
    *,
    max_drift: NonNegativeFloat = 0.1,
    clip_low: NonNegativeFloat = 0.2,
    clip_high: NonNegativeFloat = 0.2,
) -> Tensor:
    """`clipped`, without the negative advantages of a sequence that has since become much less likely."""
    fall = (tokens.sampling_logprobs - tokens.logprobs).sum(dim=1, keepdim=True) / tokens.mask.sum(dim=1, keepdim=True)
    is_dropped = (fall > max_drift) & (tokens.advantages < 0)
    return clipped(tokens, clip_low=clip_low, clip_high=clip_high) * ~is_dropped


@loss(zero_without_advantage=True)
def reinforce(tokens: Tokens) -> Tensor:
    """The plain policy gradient."""
    return -tokens.advantages * tokens.logprobs


def kl(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimate of the divergence from the reference model, which is never negative."""
    log_ratio = (reference - logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratio.exp() - log_ratio - 1


def clipped_value(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """The critic gains nothing by moving further than `clip` from its old value."""
    near = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns) ** 2, (near - returns) ** 2) / 2
