"""The whole loss of a policy update, from its parts."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rl.core.api import Tokens
from rl.core.errors import UserError
from rl.core.plugins import Plugin


@dataclass
class PolicyObjective:
    """Needs the fields `sampling_logprobs`, `advantages` and `weight`, each token's share of the loss."""

    loss: Plugin
    temperature: float = 1.0

    @functools.cached_property
    def _loss(self) -> Callable[[Tokens], Tensor]:
        return self.loss.build()

    @property
    def zero_without_advantage(self) -> bool:
        """Whether a sequence with no advantage can be skipped without changing the gradient."""
        return getattr(self.loss.load(), "zero_without_advantage", False)

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs, sampling, mask = tokens["logprobs"], tokens["sampling_logprobs"], tokens["mask"]
        losses = self._loss(Tokens(logprobs, sampling, sampling, tokens["advantages"], mask))
        if not isinstance(losses, Tensor) or losses.shape != mask.shape or not losses.requires_grad:
            raise UserError(
                f"algorithm.loss: {self.loss.use} must return a tensor of shape [sequences, tokens] that "
                "depends on tokens.logprobs.\nReturn each token's loss; the learner masks and averages them."
            )
        losses = torch.where(mask, losses, 0.0)
        (slope,) = torch.autograd.grad(losses.sum(), logprobs, retain_graph=True)
        statistics = {
            "logprob_gap": (logprobs - sampling).abs(),
            "entropy": tokens["entropy"],
            "clipped": (slope == 0) & (tokens["advantages"] != 0),
        }
        return (losses * tokens["weight"]).sum(), statistics
