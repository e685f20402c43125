"""The one training step. It needs only torch: the caller supplies `backward`, and steps the optimizer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from rl.core.sequences import Path, Sequence
from rl.learner.packing import pack
from rl.learner.token_recorder import TokenRecorder
from rl.learner.transfer import to_device
from rl.learner.tree import Tree, build_tree, count_nodes

T = TypeVar("T")
Forward = Callable[..., dict[str, Tensor]]
Outputs = dict[str, np.ndarray]

# What a rank with nothing to do runs, so that it still takes part in the collectives.
_IDLE = [Path(np.zeros(2, np.int32), np.ones(1, np.int32))]


class Objective(Protocol):
    """The loss that the training step minimises."""

    @property
    def temperature(self) -> float: ...

    @property
    def needs_entropy(self) -> bool:
        """Whether the entropy must have a gradient."""

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, Mapping[str, Tensor]]:
        """The loss of these sequences, already weighted for the whole batch, and per-token statistics.

        `tokens` holds the model's outputs, the sequences' fields and `mask`, each [sequences, tokens].
        """


class Share(list[Sequence]):
    """One replica's part of a batch, which no other replica has. A plain list is a whole batch, which they all have."""


@dataclass(frozen=True)
class Division:
    """How a batch is divided: tokens in a pass, and the place of this process's replica among the replicas."""

    budget: int
    share_prefixes: bool = True
    rank: int = 0
    ranks: int = 1
    has_mixers: bool = False
    """Recurrent layers see each path whole even in a tree, so sharing cannot stretch their budget."""

    @property
    def _counts_nodes(self) -> bool:
        return self.share_prefixes and not self.has_mixers

    def mine(self, sequences: list[Sequence]) -> list[list[int]]:
        """The indices of this replica's micro-batches. Every replica gets equally many."""
        if not isinstance(sequences, Share):
            return pack(sequences, self.budget, self.ranks, self._counts_nodes)[self.rank]
        (batches,) = pack(sequences, self.budget, 1, self._counts_nodes)
        rounds = max(self.gather(len(batches)))
        if rounds > len(batches):
            (batches,) = pack(sequences, self.budget, 1, self._counts_nodes, rounds)
        return batches

    def gather(self, value: T) -> list[T]:
        """Every replica's value. That of a replica with several ranks comes several times."""
        if self.ranks == 1:
            return [value]
        values = [value] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(values, value)
        return values

    def overflows(self, sequence: Sequence) -> bool:
        """Whether it is over the budget, and has paths that could go apart."""
        return len(sequence.paths) > 1 and count_nodes(sequence.paths, self._counts_nodes) > self.budget


def accumulate(
    forward: Forward,
    sequences: list[Sequence],
    objective: Objective,
    backward: Callable[[Tensor, bool], None],
    division: Division,
    recorder: TokenRecorder | None = None,
) -> dict[str, float]:
    """Runs this rank's micro-batches, calling `backward(loss, is_last)`. Returns sums to be added over ranks.

    Nothing is read back from the device before the end, so a GPU always has work queued.
    """
    recorder = recorder or TokenRecorder({})
    counts: Counter[str] = Counter()
    totals: list[dict[str, Tensor]] = []
    is_share = isinstance(sequences, Share)
    large = _alike(sequences, (sequence for sequence in sequences if division.overflows(sequence)))
    whole = _alike(sequences, (sequence for sequence in sequences if not division.overflows(sequence)))
    work = [([whole[i] for i in batch], objective) for batch in division.mine(whole)]
    # Each pass is a collective, so a replica without large sequences must follow those that have some.
    has_large = any(division.gather(bool(large))) if is_share else bool(large)
    if has_large:
        pieces, large_totals = _linearise(forward, large, objective, division, recorder)
        totals += [large_totals] if is_share or division.rank == 0 else []
        work += [([pieces[i] for i in batch], _Linear()) for batch in division.mine(pieces)]
    trees = _trees_ahead([batch for batch, _ in work], division.share_prefixes)
    for index, ((batch, loss_of), tree) in enumerate(zip(work, trees, strict=True)):
        outputs = forward(tree, objective.temperature, objective.needs_entropy)
        if batch:
            recorder.note(batch, outputs)
            tokens = padded(batch, outputs)
            loss, statistics = loss_of(tokens)
            counts["nodes"] += len(tree)
            totals += [_totals(loss, statistics, tokens)] if loss_of is objective else []
        else:
            loss = 0 * torch.cat(list(outputs.values())).sum()
        backward(loss, index == len(work) - 1)
    for named in totals:
        counts.update({name: total.item() for name, total in named.items()})
    return dict(counts)


def _alike(original: list[Sequence], sequences: Iterable[Sequence]) -> list[Sequence]:
    """What is made from a share is a share too."""
    return Share(sequences) if isinstance(original, Share) else list(sequences)


def _trees_ahead(batches: list[list[Sequence]], share: bool) -> Iterator[Tree]:
    """Each micro-batch's tree. The next is built while the caller works on this one."""

    def build(batch: list[Sequence]) -> Tree:
        tree = build_tree(_paths(batch), share)
        _ = tree.predictions
        return tree

    with ThreadPoolExecutor(1, "trees") as builder:
        coming = builder.submit(build, batches[0])
        for batch in batches[1:]:
            ready, coming = coming, builder.submit(build, batch)
            yield ready.result()
        yield coming.result()


@torch.no_grad()
def score(forward: Forward, sequences: list[Sequence], temperature: float, division: Division) -> list[Outputs]:
    """The model's outputs for each sequence, without a gradient. Every rank gets all those of a whole batch."""
    pieces = _alike(sequences, (Sequence([path]) for sequence in sequences for path in sequence.paths))
    scored: dict[int, Outputs] = {}
    for batch in division.mine(pieces):
        outputs = forward(_paths([pieces[i] for i in batch]), temperature, False)
        cuts = np.cumsum([len(pieces[i]) for i in batch], dtype=int)
        parts = {name: np.split(values.cpu().numpy(), cuts) for name, values in outputs.items()}
        scored |= {i: {name: split[n] for name, split in parts.items()} for n, i in enumerate(batch)}
    if not isinstance(sequences, Share):
        scored = {index: outputs for part in division.gather(scored) for index, outputs in part.items()}
    in_order = (scored[index] for index in range(len(pieces)))
    return [_joined([next(in_order) for _ in sequence.paths]) for sequence in sequences]


def padded(sequences: list[Sequence], outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Flat outputs and the sequences' fields, as [sequences, tokens]."""
    device, lengths = outputs["logprobs"].device, np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    # By index and not by mask, whose count the host would have to wait for.
    places = to_device(np.flatnonzero(mask), device)
    fields = {name: to_device(values, device) for name, values in _joined([s.fields for s in sequences]).items()}
    tokens = {
        name: values.new_zeros(mask.size).index_copy(0, places, values).view(mask.shape)
        for name, values in {**fields, **outputs}.items()
    }
    return tokens | {"mask": to_device(mask, device)}


def _paths(sequences: list[Sequence]) -> list[Path]:
    return [path for sequence in sequences for path in sequence.paths] or _IDLE


def _joined(parts: list[Outputs]) -> Outputs:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _totals(loss: Tensor, statistics: Mapping[str, Tensor], tokens: Mapping[str, Tensor]) -> dict[str, Tensor]:
    mask = tokens["mask"]
    totals = {name: torch.where(mask, values.detach(), 0).sum() for name, values in statistics.items()}
    return totals | {"loss": loss.detach(), "tokens": mask.sum()}


def _linearise(
    forward: Forward, sequences: list[Sequence], objective: Objective, division: Division, recorder: TokenRecorder
) -> tuple[list[Sequence], dict[str, Tensor]]:
    """Splits sequences into their paths, although the loss must see them whole.

    A first pass finds the loss's slope at each output. By the chain rule, paths that carry those slopes
    give the same gradient in any micro-batch.
    """
    scored = score(forward, sequences, objective.temperature, division)
    if not sequences:
        return sequences, {}
    outputs = {name: torch.from_numpy(values).requires_grad_() for name, values in _joined(scored).items()}
    recorder.note(sequences, outputs)
    tokens = padded(sequences, outputs)
    loss, statistics = objective(tokens)
    slopes = torch.autograd.grad(loss, list(outputs.values()), allow_unused=True, materialize_grads=True)
    paths = _paths(sequences)
    cuts = np.cumsum([len(path.targets) for path in paths])
    fields = {f"{name}_slope": np.split(slope.numpy(), cuts) for name, slope in zip(outputs, slopes, strict=True)}
    pieces = (Sequence([path], {name: split[i] for name, split in fields.items()}) for i, path in enumerate(paths))
    return _alike(sequences, pieces), _totals(loss, statistics, tokens)


class _Linear:
    """An objective with given slopes, to carry an episode's gradient through separate passes."""

    temperature, needs_entropy = 1.0, False

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        terms = [tokens[name.removesuffix("_slope")] * slope for name, slope in tokens.items() if "_slope" in name]
        return torch.stack(terms).sum(), {}
