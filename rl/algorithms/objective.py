"""The whole loss of an update, from its parts. Every sequence has a `weight`: each token's share of it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rl.algorithms.losses import clipped_value, kl
from rl.config.algorithm import CriticConfig
from rl.core.api import Tokens
from rl.core.errors import UserError, describe
from rl.core.plugins import Plugin


class Objective:
    """The base of a method's loss. It is pickled to each learner rank, which calls it for every micro-batch."""

    temperature: float = 1.0
    needs_entropy: bool = False
    """Whether `entropy` has a gradient."""

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Takes `logprobs`, `entropy`, `mask`, `weight` and the sequences' own fields, each [sequences, tokens].

        Returns these sequences' share of the batch's loss, and per-token metrics, which are averaged.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Likelihood(Objective):
    """Supervised learning: the negative log-probability of the targets."""

    temperature: float = 1.0
    needs_entropy: bool = False

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return -(tokens["logprobs"] * tokens["weight"]).sum(), {"entropy": tokens["entropy"]}


@dataclass(frozen=True)
class PolicyObjective:
    """Needs the fields `sampling_logprobs` and `advantages`.

    `kl` needs `reference_logprobs`, and a critic `old_values` and `returns`. A correction needs
    `old_logprobs`, unless the weights are still those of the step's start.
    """

    loss: Plugin
    temperature: float = 1.0
    correction: Plugin | None = None
    kl: float = 0.0
    entropy: float = 0.0
    critic: CriticConfig | None = None
    critic_only: bool = False

    @property
    def needs_entropy(self) -> bool:
        return bool(self.entropy)

    @property
    def zero_without_advantage(self) -> bool:
        """Whether a sequence with no advantage can be skipped without changing the gradient."""
        promised = getattr(self.loss.load(), "zero_without_advantage", False)
        return promised and not (self.kl or self.entropy or self.critic)

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs, sampling, mask = tokens["logprobs"], tokens["sampling_logprobs"], tokens["mask"]
        old = tokens.get("old_logprobs", logprobs.detach()) if self.correction else sampling
        seen = Tokens(logprobs, old, sampling, tokens["advantages"], mask)
        losses = _per_token(self.loss, seen)
        if not losses.requires_grad:
            raise UserError(f"algorithm.loss: {self.loss.use} has no gradient.\nIt must depend on tokens.logprobs.")
        if self.correction:
            losses = losses * _per_token(self.correction, dataclasses.replace(seen, logprobs=logprobs.detach()))
        (slope,) = torch.autograd.grad(losses.sum(), logprobs, retain_graph=True)
        statistics = {
            "logprob_gap": (logprobs - sampling).abs(),
            "entropy": tokens["entropy"],
            "clipped": (slope == 0) & (tokens["advantages"] != 0),
        }
        if self.kl:
            statistics["kl"] = kl(logprobs, tokens["reference_logprobs"])
            losses = losses + self.kl * statistics["kl"]
        if self.entropy:
            losses = losses - self.entropy * tokens["entropy"]
        if self.critic:
            value_loss = clipped_value(tokens["values"], tokens["old_values"], tokens["returns"], self.critic.clip)
            statistics["value_loss"] = value_loss
            # Times zero and not left out, because ZeRO expects a gradient for every parameter.
            losses = losses * (not self.critic_only) + self.critic.weight * value_loss
        return (losses * tokens["weight"]).sum(), statistics


def _per_token(plugin: Plugin, tokens: Tokens) -> Tensor:
    try:
        values = plugin.build()(tokens)
    except Exception as error:
        raise UserError(f"algorithm.{plugin.kind}: {plugin.use} failed: {describe(error)}\nCorrect it.") from error
    if not isinstance(values, Tensor) or values.shape != tokens.mask.shape:
        raise UserError(
            f"algorithm.{plugin.kind}: {plugin.use} must return a tensor of shape [sequences, tokens].\n"
            "Return a number for each token. The learner masks and averages them."
        )
    return torch.where(tokens.mask, values, 0.0)
