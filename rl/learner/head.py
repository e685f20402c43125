"""From hidden states to the targets' log-probabilities and the entropy, without ever holding all the logits."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl.core.logits import float32_logits
from rl.learner.compiler import Compiler
from rl.learner.kept_logits import KeptLogits
from rl.learner.transfer import to_device
from rl.learner.tree import Predictions
from rl.models.families import family_of

# Logits in a chunk: 128 MiB in float32 on a CPU, and 1 GiB on a GPU.
CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
SAVED_CHUNKS = 2
"""The last ones stay for the backward pass. The others are computed again there."""
_CACHED_LOGITS = 1 << 17  # With their temporaries, as many as stay in a CPU's cache between passes.


class Shaping(NamedTuple):
    """What turns the output layer's products into the scores that are sampled from."""

    scale: float
    cap: float | None
    temperature: float

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap:
            return torch.tanh(logits.float() * (self.scale / self.cap)) * (self.cap / self.temperature)
        gain = self.scale / self.temperature
        return logits.float() if gain == 1 else logits.float() * gain

    def chain(self, slopes: Tensor, scores: Tensor) -> Tensor:
        """From slopes at the scores to slopes at the logits."""
        if self.cap:
            slopes = slopes * (1 - (scores * (self.temperature / self.cap)).square())
        gain = self.scale / self.temperature
        return slopes if gain == 1 else slopes * gain


def _summarise(logits: Tensor, shaping: Shaping) -> tuple[Tensor, Tensor]:
    """Each row's log-normaliser and entropy."""
    scores = shaping(logits)
    top = scores.amax(dim=1)
    shifted = scores - top[:, None]
    weights = shifted.exp()
    total = weights.sum(dim=1)
    return top + total.log(), total.log() - (weights * shifted).sum(dim=1) / total


def _slopes(
    logits: Tensor, shaping: Shaping, normaliser: Tensor, level: Tensor, tilt: Tensor | None, own: Tensor | None = None
) -> Tensor:
    """The loss's slope at logits: probability times (`level` + `tilt` x log-probability), plus a target's `own`."""
    scores = shaping(logits)
    logprobs = scores - normaliser
    slopes = logprobs.exp() * (level if tilt is None else level + tilt * logprobs)
    return shaping.chain(slopes if own is None else slopes + own, scores)


def _overwrite_with_slopes(
    logits: Tensor, shaping: Shaping, normaliser: Tensor, level: Tensor, tilt: Tensor | None
) -> None:
    logits.copy_(_slopes(logits, shaping, normaliser, level, tilt))


class Head(nn.Module):
    """Shares the model's output weights.

    All chunks run inside one call of one module, so ZeRO-3 gathers the weights once on every rank,
    however many chunks each has.
    """

    def __init__(self, model: Any, float32: bool = False) -> None:
        """With `float32`, logits are not rounded to the weights' dtype."""
        super().__init__()
        linear, family = model.get_output_embeddings(), family_of(model.config)
        self.weight, self.bias = linear.weight, linear.bias
        self.float32 = float32
        self._scale, self._cap = family.logit_scale, family.logit_cap
        self.chunk_logits: int | None = None
        self.fuse(None)

    def fuse(self, compiler: Compiler | None) -> None:
        """Compiles each pass over the logits into one kernel, or with None goes back to plain torch."""
        self.summarise = compiler(_summarise) if compiler else _summarise
        self.overwrite_with_slopes = compiler(_overwrite_with_slopes) if compiler else _overwrite_with_slopes
        self.is_fused = compiler is not None

    def forward(
        self, hidden: Tensor, predictions: Predictions, temperature: float, entropy_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        """Each pair's log-probability, and each row's entropy. `hidden` has a row for each of `predictions.nodes`.

        Both are over the row's kept set, if it has one.
        """
        most = max(1, (self.chunk_logits or CHUNK_LOGITS["cpu" if hidden.is_cpu else "cuda"]) // len(self.weight))
        chunks = list(_chunks(predictions, most, hidden.device))
        shaping = Shaping(self._scale, self._cap, temperature)
        return _Scores.apply(hidden, self.weight, self.bias, self, chunks, shaping, entropy_gradient)

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return (float32_logits if self.float32 else nn.functional.linear)(hidden, weight, bias)

    def blocks(self, logits: Tensor) -> list[slice]:
        """The rows that go through a pass together."""
        size = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu and not self.is_fused else len(logits)
        return [slice(start, start + size) for start in range(0, len(logits), size)]


class _Chunk(NamedTuple):
    """The rows whose logits are computed together, and the targets among them."""

    rows: slice
    pairs: slice
    pair_rows: Tensor
    """Counted from the chunk's first row."""
    pair_tokens: Tensor
    kept: KeptLogits | None


def _chunks(predictions: Predictions, most: int, device: torch.device) -> Iterator[_Chunk]:
    """Of equal size, so that no last one is too small to be efficient."""
    total = len(predictions.nodes)
    cuts = np.linspace(0, total, 1 + -(-total // most), dtype=np.int64).tolist()
    for start, end in itertools.pairwise(cuts):
        pairs = slice(*np.searchsorted(predictions.rows, [start, end]).tolist())
        rows, tokens = predictions.rows[pairs] - start, predictions.tokens[pairs]
        kept = None if predictions.kept is None else KeptLogits.of(predictions.kept[start:end], device)
        yield _Chunk(slice(start, end), pairs, to_device(rows, device), to_device(tokens, device), kept)


class _Scores(torch.autograd.Function):
    """Written out, because autograd would keep several float32 copies of every chunk's logits."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        chunks: list[_Chunk],
        shaping: Shaping,
        entropy_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        context.logits, logprobs, normalisers, entropies = {}, [], [], []
        hidden_rows = hidden.detach()
        for index, chunk in enumerate(chunks):
            logits = head.logits(hidden_rows[chunk.rows], weight, bias)
            normaliser, entropy = _summarise_rows(head, logits, chunk.kept, shaping)
            logprobs.append(shaping(logits[chunk.pair_rows, chunk.pair_tokens]) - normaliser[chunk.pair_rows])
            normalisers.append(normaliser)
            entropies.append(entropy)
            if index >= len(chunks) - SAVED_CHUNKS:
                context.logits[index] = logits
        entropy = torch.cat(entropies)
        context.save_for_backward(hidden, weight, bias, torch.cat(normalisers), entropy)
        context.settings = head, chunks, shaping, entropy_gradient
        if not entropy_gradient:
            context.mark_non_differentiable(entropy)
        return torch.cat(logprobs), entropy

    @staticmethod
    def backward(context: Any, pair_slopes: Tensor, entropy_slopes: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, normalisers, entropy = context.saved_tensors
        head, chunks, shaping, entropy_gradient = context.settings
        _, trains_weight, trains_bias, *_ = context.needs_input_grad
        of_hidden, of_weight = torch.empty_like(hidden), None
        of_bias = torch.zeros_like(bias) if trains_bias else None
        for index, chunk in reversed(list(enumerate(chunks))):
            states = hidden[chunk.rows]
            logits = context.logits.pop(index) if index in context.logits else head.logits(states, weight, bias)
            own = pair_slopes[chunk.pairs]
            level = own.new_zeros(len(states)).index_add_(0, chunk.pair_rows, -own)
            tilt = -entropy_slopes[chunk.rows] if entropy_gradient else None
            if tilt is not None:
                level += tilt * entropy[chunk.rows]
            slopes = _logit_slopes(head, logits, chunk, shaping, (normalisers[chunk.rows], level, tilt), own)
            slopes = slopes.to(weight.dtype)
            torch.mm(slopes, weight, out=of_hidden[chunk.rows])
            if trains_weight:
                of_weight = slopes.T @ states if of_weight is None else of_weight.addmm_(slopes.T, states)
            if of_bias is not None:
                of_bias += slopes.sum(dim=0)
        return of_hidden, of_weight, of_bias, None, None, None, None


def _summarise_rows(head: Head, logits: Tensor, kept: KeptLogits | None, shaping: Shaping) -> tuple[Tensor, Tensor]:
    """Each row's log-normaliser and entropy, over its kept set or else the vocabulary."""
    if kept is None:
        summaries = [head.summarise(logits[block], shaping) for block in head.blocks(logits)]
        normaliser, entropy = (torch.cat(parts) for parts in zip(*summaries, strict=True))
        return normaliser, entropy
    normaliser, entropy = kept.summarise(shaping(logits[kept.rows, kept.tokens]))
    if kept.is_whole is None:
        return normaliser, entropy
    whole_normaliser, whole_entropy = _summarise_rows(head, logits, None, shaping)
    return torch.where(kept.is_whole, whole_normaliser, normaliser), torch.where(kept.is_whole, whole_entropy, entropy)


def _logit_slopes(
    head: Head,
    logits: Tensor,
    chunk: _Chunk,
    shaping: Shaping,
    by_row: tuple[Tensor, Tensor, Tensor | None],
    own: Tensor,
) -> Tensor:
    """In the memory of `logits`. `by_row` holds the normaliser, level and tilt of `_slopes`."""

    def select(rows: Any) -> list[Any]:
        return [None if values is None else values[rows] for values in by_row]

    def overwrite_rows() -> None:
        for block in head.blocks(logits):
            head.overwrite_with_slopes(logits[block], shaping, *select((block, None)))

    # A likely target's two terms nearly cancel, so they are added before anything is rounded to bfloat16.
    places = chunk.pair_rows, chunk.pair_tokens
    normaliser, level, tilt = select(chunk.pair_rows)
    at_targets = _slopes(logits[places], shaping, normaliser, level, tilt, own)
    if (kept := chunk.kept) is None:
        overwrite_rows()
    else:
        at_kept = _slopes(logits[kept.rows, kept.tokens], shaping, *select(kept.rows))
        # A token outside its row's set has no effect on the loss.
        if kept.is_whole is None:
            logits.zero_()
        else:
            overwrite_rows()
            logits.masked_fill_(~kept.is_whole[:, None], 0)
        logits.index_put_((kept.rows, kept.tokens), at_kept.to(logits.dtype))
    return logits.index_put_(places, at_targets.to(logits.dtype))
