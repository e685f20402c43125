"""The one training step. It needs only torch: the caller supplies `backward`, and steps the optimizer."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl.core.sequences import Path, Sequence
from rl.learner.packing import pack
from rl.learner.tree import count_nodes

Forward = Callable[..., dict[str, Tensor]]
Outputs = dict[str, np.ndarray]

# What a rank with nothing to do runs, so that it still takes part in the collectives.
_IDLE = [Path(np.zeros(2, np.int32), np.ones(1, np.int32))]


class Objective(Protocol):
    @property
    def temperature(self) -> float: ...

    @property
    def needs_entropy(self) -> bool:
        """Whether the entropy must have a gradient."""

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, Mapping[str, Tensor]]:
        """The loss of these sequences, already weighted for the whole batch, and per-token statistics.

        `tokens` holds the model's outputs, the sequences' fields and `mask`, each [sequences, tokens].
        """


@dataclass(frozen=True)
class Division:
    """How a batch is divided: tokens in a pass, and this process's place among the ranks."""

    budget: int
    share_prefixes: bool = True
    rank: int = 0
    ranks: int = 1

    def mine(self, sequences: list[Sequence]) -> list[list[int]]:
        return pack(sequences, self.budget, self.ranks, self.share_prefixes)[self.rank]

    def overflows(self, sequence: Sequence) -> bool:
        """Whether it is over the budget, and has paths that could go apart."""
        return len(sequence.paths) > 1 and count_nodes(sequence.paths, self.share_prefixes) > self.budget


def accumulate(
    forward: Forward,
    sequences: list[Sequence],
    objective: Objective,
    backward: Callable[[Tensor, bool], None],
    division: Division,
) -> dict[str, float]:
    """Runs this rank's micro-batches, calling `backward(loss, is_last)`. Returns sums to be added over ranks."""
    sums: Counter[str] = Counter()
    large = [sequence for sequence in sequences if division.overflows(sequence)]
    whole = [sequence for sequence in sequences if not division.overflows(sequence)]
    work = [([whole[i] for i in batch], objective) for batch in division.mine(whole)]
    if large:
        pieces, large_sums = _linearise(forward, large, objective, division)
        sums.update(large_sums if division.rank == 0 else {})
        work += [([pieces[i] for i in batch], _Linear()) for batch in division.mine(pieces)]
    for index, (batch, loss_of) in enumerate(work):
        outputs = forward(_paths(batch), objective.temperature, objective.needs_entropy)
        nodes = int(outputs.pop("nodes"))
        if batch:
            tokens = padded(batch, outputs)
            loss, statistics = loss_of(tokens)
            sums.update({"nodes": nodes, **(_totals(loss, statistics, tokens) if loss_of is objective else {})})
        else:
            loss = 0 * torch.cat(list(outputs.values())).sum()
        backward(loss, index == len(work) - 1)
    return dict(sums)


@torch.no_grad()
def score(forward: Forward, sequences: list[Sequence], temperature: float, division: Division) -> list[Outputs]:
    """The model's outputs for each sequence, on every rank, without a gradient."""
    pieces = [Sequence([path]) for sequence in sequences for path in sequence.paths]
    scored: dict[int, Outputs] = {}
    for batch in division.mine(pieces):
        outputs = forward(_paths([pieces[i] for i in batch]), temperature, False)
        del outputs["nodes"]
        cuts = np.cumsum([len(pieces[i]) for i in batch], dtype=int)
        parts = {name: np.split(values.cpu().numpy(), cuts) for name, values in outputs.items()}
        scored |= {i: {name: split[n] for name, split in parts.items()} for n, i in enumerate(batch)}
    if division.ranks > 1:
        shares: list[dict[int, Outputs]] = [{} for _ in range(division.ranks)]
        torch.distributed.all_gather_object(shares, scored)
        scored = {index: outputs for share in shares for index, outputs in share.items()}
    in_order = (scored[index] for index in range(len(pieces)))
    return [_joined([next(in_order) for _ in sequence.paths]) for sequence in sequences]


def padded(sequences: list[Sequence], outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Flat outputs and the sequences' fields, as [sequences, tokens]."""
    device, lengths = outputs["logprobs"].device, [len(sequence) for sequence in sequences]
    mask = pad_sequence([torch.ones(length, dtype=torch.bool) for length in lengths], batch_first=True).to(device)
    fields = {name: torch.from_numpy(v).to(device) for name, v in _joined([s.fields for s in sequences]).items()}
    tokens = {name: v.new_zeros(mask.shape).masked_scatter(mask, v) for name, v in {**fields, **outputs}.items()}
    return tokens | {"mask": mask}


def _paths(sequences: list[Sequence]) -> list[Path]:
    return [path for sequence in sequences for path in sequence.paths] or _IDLE


def _joined(parts: list[Outputs]) -> Outputs:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _totals(loss: Tensor, statistics: Mapping[str, Tensor], tokens: Mapping[str, Tensor]) -> dict[str, float]:
    mask = tokens["mask"]
    totals = {name: values.detach()[mask].sum().item() for name, values in statistics.items()}
    return totals | {"loss": loss.item(), "tokens": int(mask.sum())}


def _linearise(
    forward: Forward, sequences: list[Sequence], objective: Objective, division: Division
) -> tuple[list[Sequence], dict[str, float]]:
    """Splits sequences into their paths, although the loss must see them whole.

    A first pass finds the loss's slope at each output. By the chain rule, paths that carry those slopes
    give the same gradient in any micro-batch.
    """
    scored = _joined(score(forward, sequences, objective.temperature, division))
    outputs = {name: torch.from_numpy(values).requires_grad_() for name, values in scored.items()}
    tokens = padded(sequences, outputs)
    loss, statistics = objective(tokens)
    slopes = torch.autograd.grad(loss, list(outputs.values()), allow_unused=True, materialize_grads=True)
    paths = _paths(sequences)
    cuts = np.cumsum([len(path.targets) for path in paths])
    fields = {f"{name}_slope": np.split(slope.numpy(), cuts) for name, slope in zip(outputs, slopes, strict=True)}
    pieces = [Sequence([path], {name: split[i] for name, split in fields.items()}) for i, path in enumerate(paths)]
    return pieces, _totals(loss, statistics, tokens)


class _Linear:
    temperature, needs_entropy = 1.0, False

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        terms = [tokens[name.removesuffix("_slope")] * slope for name, slope in tokens.items() if "_slope" in name]
        return torch.stack(terms).sum(), {}
