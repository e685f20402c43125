"""The whole loss of an update, from its parts. Every sequence has a `weight`: each token's share of it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rl.algorithms.group_credit import OWN_FIELD
from rl.algorithms.losses import clipped_value, kl
from rl.config.algorithm import CriticConfig
from rl.config.section import Schedule
from rl.core.api import Need, Tokens, needs_of
from rl.core.errors import UserError, describe
from rl.core.plugins import Plugin

OWN_METRIC = "loss_metrics/"
"""Starts the name of a statistic that a plugin returned."""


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
    progress: tuple[int, int] = (0, 1)
    """The completed steps and the run's, for the critic's schedules."""

    @property
    def _needs(self) -> frozenset[Need]:
        return needs_of(self.loss.load()) | needs_of(self.correction and self.correction.load())

    @property
    def needs_entropy(self) -> bool:
        return bool(self.entropy) or "entropy" in self._needs

    @property
    def needs_reference(self) -> bool:
        return bool(self.kl) or "reference_logprobs" in self._needs

    @property
    def zero_without_advantage(self) -> bool:
        """Whether a sequence with no advantage can be skipped without changing the gradient."""
        promised = getattr(self.loss.load(), "zero_without_advantage", False)
        return promised and not (self.kl or self.entropy or self.critic)

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs, sampling = tokens["logprobs"], tokens["sampling_logprobs"]
        losses, statistics = self._policy_losses(self._as_seen(tokens))
        (slope,) = torch.autograd.grad(losses.sum(), logprobs, retain_graph=True, materialize_grads=True)
        statistics |= {
            "logprob_gap": (logprobs - sampling).abs(),
            "drift": kl(sampling, logprobs),
            "entropy": tokens["entropy"],
            "clipped": (slope == 0) & (tokens["advantages"] != 0),
        }
        if self.needs_reference:
            statistics["kl"] = kl(logprobs, tokens["reference_logprobs"])
        if self.kl:
            losses = losses + self.kl * statistics["kl"]
        if self.entropy:
            losses = losses - self.entropy * tokens["entropy"]
        if self.critic:
            clip = Schedule.of(self.critic.clip).at(*self.progress)
            weight = Schedule.of(self.critic.weight).at(*self.progress)
            statistics["value_loss"] = clipped_value(tokens["values"], tokens["old_values"], tokens["returns"], clip)
            # Times zero and not left out, because ZeRO expects a gradient for every parameter.
            losses = losses * (not self.critic_only) + weight * statistics["value_loss"]
        return (losses * tokens["weight"]).sum(), statistics

    def _as_seen(self, tokens: Mapping[str, Tensor]) -> Tokens:
        logprobs, sampling = tokens["logprobs"], tokens["sampling_logprobs"]
        old = tokens.get("old_logprobs", logprobs.detach()) if self.correction else sampling
        extras = {name: tokens.get(name) for name in ("ids", "turns", "versions", "staleness", *self._needs)}
        own = {name.removeprefix(OWN_FIELD): values for name, values in tokens.items() if name.startswith(OWN_FIELD)}
        return Tokens(logprobs, old, sampling, tokens["advantages"], tokens["mask"], fields=own, **extras)

    def _policy_losses(self, seen: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's corrected loss, and the plugins' own metrics."""
        losses, metrics = _per_token(self.loss, seen)
        if not losses.requires_grad:
            raise UserError(f"algorithm.loss: {self.loss.use} has no gradient.\nIt must depend on tokens.logprobs.")
        if not self.correction:
            return losses, metrics
        with torch.no_grad():
            weights, more = _per_token(self.correction, dataclasses.replace(seen, logprobs=seen.logprobs.detach()))
        return losses * weights, metrics | more


def _per_token(plugin: Plugin, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
    where = f"algorithm.{plugin.kind}: {plugin.use}"
    try:
        result = plugin.build()(tokens)
    except Exception as error:
        raise UserError(f"{where} failed: {describe(error)}\n{_remedy(error)}") from error
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    values, metrics = result if has_metrics else (result, {})
    if not _has_shape_of(values, tokens):
        raise UserError(
            f"{where} must return a tensor of shape [sequences, tokens].\n"
            "Return a number for each token. The learner masks and averages them."
        )
    for name, metric in metrics.items():
        if not _has_shape_of(metric, tokens):
            raise UserError(
                f"{where}: its metric {name} must be a tensor of shape [sequences, tokens].\n"
                "Return a number for each token. The learner averages them over the whole batch."
            )
    return torch.where(tokens.mask, values, 0.0), {f"{OWN_METRIC}{name}": metric for name, metric in metrics.items()}


def _has_shape_of(values: object, tokens: Tokens) -> bool:
    return isinstance(values, Tensor) and values.shape == tokens.mask.shape


def _remedy(error: Exception) -> str:
    if "NoneType" in str(error):
        return 'To read tokens.entropy or tokens.reference_logprobs, name it in @rl.loss(needs=["entropy"]).'
    if isinstance(error, KeyError):
        return "tokens.fields holds only what algorithm.advantage attaches. Check both."
    return "Correct it."
