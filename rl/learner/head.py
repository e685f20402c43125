"""From hidden states to the targets' log-probabilities, without holding all the logits."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Logits held at once: 128 MiB in float32 on a CPU, and 1 GiB on a GPU.
_CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
_KEPT_CHUNKS = 2
_CACHED_LOGITS = 1 << 19  # As many as stay in a CPU's cache between passes.


class Head(nn.Module):
    """Shares the model's output weights.

    All chunks run inside one call of one module, so ZeRO-3 gathers the weights once on every rank,
    however many chunks each has.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        linear, config = model.get_output_embeddings(), model.config.get_text_config()
        self.weight, self.bias = linear.weight, linear.bias
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.chunk_logits: int | None = None

    def forward(
        self, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and the entropy there. Target `i` is predicted by `hidden[rows[i]]`."""
        score = functools.partial(self._score, temperature=temperature, entropy_gradient=entropy_gradient)
        size = max(1, (self.chunk_logits or _CHUNK_LOGITS[hidden.device.type]) // len(self.weight))
        if len(hidden) <= size:
            return score(hidden, rows, targets)
        order = rows.argsort(stable=True)
        counts = torch.bincount(rows // size).tolist()
        chunks = zip(hidden.split(size), (rows[order] % size).split(counts), targets[order].split(counts), strict=True)
        # All but the last chunks' logits are dropped, and computed again in the backward pass.
        dropped, again = len(counts) - _KEPT_CHUNKS, functools.partial(checkpoint, score, use_reentrant=False)
        scored = [(again if index < dropped else score)(*chunk) for index, chunk in enumerate(chunks)]
        logprobs, entropy = (torch.cat(parts)[order.argsort()] for parts in zip(*scored, strict=True))
        return logprobs, entropy

    def _score(
        self, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        logits = nn.functional.linear(hidden, self.weight, self.bias).float()
        if self._scale != 1:
            logits = logits * self._scale
        if self._cap:
            logits = torch.tanh(logits / self._cap) * self._cap
        logits = logits if temperature == 1 else logits / temperature
        if not entropy_gradient:
            return _Targets.apply(logits, rows, targets)
        logprobs = logits.log_softmax(dim=1)
        return logprobs[rows, targets], -torch.linalg.vecdot(logprobs.exp(), logprobs)[rows]


class _Targets(torch.autograd.Function):
    """The same in the logits' own memory, which holds the probabilities and then the gradient."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        chosen, normalisers, entropies = logits[rows, targets], [], []
        for block in logits.split(max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)):
            logprobs = block.log_softmax(dim=1)
            normalisers.append(block.amax(dim=1) - logprobs.amax(dim=1))
            entropies.append(-logprobs.mul_(torch.exp(logprobs, out=block)).sum(dim=1))
        context.save_for_backward(logits, rows, targets)
        context.mark_non_differentiable(entropy := torch.cat(entropies)[rows])
        return chosen - torch.cat(normalisers)[rows], entropy

    @staticmethod
    def backward(context: Any, slopes: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        probabilities, rows, targets = context.saved_tensors
        totals = slopes.new_zeros(len(probabilities)).index_add_(0, rows, slopes)
        return probabilities.mul_(-totals[:, None]).index_put_((rows, targets), slopes, accumulate=True), None, None
