"""Objectives for pairs and for step labels. Each row's `weight` adds up to its share of the batch.

A pair is one sequence of two branches, so its prompt is computed once and no micro-batch can split it. The field
`side` is 1 on the chosen branch, and -1 on the rejected one.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

Result = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class _OverRows:
    """`batch_tokens` is the number of targets in the whole batch."""

    batch_tokens: int
    temperature: float = 1.0
    needs_entropy: bool = False

    def _ranking(self, margins: Tensor, tokens: Mapping[str, Tensor], penalty: Tensor | float = 0.0) -> Result:
        """Bradley and Terry's loss. Statistics are scaled so that their mean over tokens is the mean over pairs."""
        weight = tokens["weight"]
        figures = {"accuracy": (margins.sign() + 1) / 2, "margin": margins}
        statistics = {name: values[:, None] * weight * self.batch_tokens for name, values in figures.items()}
        return ((penalty - logsigmoid(margins)) * weight.sum(dim=1)).sum(), statistics


@dataclass(frozen=True, kw_only=True)
class Dpo(_OverRows):
    """DPO's loss. Needs the field `reference_logprobs`."""

    beta: float

    def __call__(self, tokens: Mapping[str, Tensor]) -> Result:
        gains = tokens["logprobs"] - tokens["reference_logprobs"]
        return self._ranking(self.beta * (tokens["side"] * gains).sum(dim=1), tokens)


@dataclass(frozen=True, kw_only=True)
class OutcomeReward(_OverRows):
    """Ranks two whole replies by their values. `centre` keeps the values near 0."""

    centre: float = 0.0

    def __call__(self, tokens: Mapping[str, Tensor]) -> Result:
        rewards = tokens["values"]
        penalty = self.centre * rewards.sum(dim=1) ** 2 + _unused(tokens)
        return self._ranking((tokens["side"] * rewards).sum(dim=1), tokens, penalty)


@dataclass(frozen=True, kw_only=True)
class ProcessReward(_OverRows):
    """Classifies each step as right or wrong. Needs the field `labels`."""

    def __call__(self, tokens: Mapping[str, Tensor]) -> Result:
        logits, labels = tokens["values"], tokens["labels"]
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return (losses * tokens["weight"]).sum() + _unused(tokens), {"accuracy": (logits >= 0) == labels.bool()}


def _unused(tokens: Mapping[str, Tensor]) -> Tensor:
    """Zero, through the language model's head, because ZeRO expects a gradient for every parameter."""
    return 0 * tokens["logprobs"].sum()
