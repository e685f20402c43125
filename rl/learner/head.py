"""From hidden states to the targets' log-probabilities, without holding all the logits."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Logits held at once: 128 MiB in float32 on a CPU, and 1 GiB on a GPU.
_CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
_KEPT_CHUNKS = 2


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
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(dim=1)
        source = logprobs if entropy_gradient else logprobs.detach()
        entropy = -torch.linalg.vecdot(source.exp(), source)
        return logprobs[rows, targets], entropy[rows]
