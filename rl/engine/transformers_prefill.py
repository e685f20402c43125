"""Computing many contexts in the transformers backend, without repeating their common start or much padding."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from rl.core.prefixes import common_length

Context = tuple[int, ...]

_PASS_TOKENS = 512  # Enough for efficient matrix products on a CPU. A GPU takes all contexts in one pass.
_LEAST_PREFIX = 8  # A shorter one saves less than its own pass costs.


class Prefilled(NamedTuple):
    """A row for each context. `mask` is 0 at the cache's padding, and `logits` predict the next token."""

    cache: Any
    mask: Tensor
    logits: Tensor


def forward(model: Any, ids: Tensor, mask: Tensor, cache: Any) -> Prefilled:
    """`mask` covers the cache and then `ids`."""
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    output = model(
        input_ids=ids,
        attention_mask=mask,
        position_ids=positions,
        past_key_values=cache,
        use_cache=True,
        logits_to_keep=1,
    )
    return Prefilled(output.past_key_values, mask, output.logits[:, -1].float())


def left_padded(contexts: Sequence[Context], device: torch.device) -> tuple[Tensor, Tensor]:
    """Their ids and their mask."""
    width = max(map(len, contexts))
    ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in contexts], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in contexts], device=device)
    return ids, mask


def can_share_prefix(model: Any) -> bool:
    """Sharing puts padding after the prefix. A window would count it, and a recurrent layer would run over it."""
    has_plain_layers = all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)
    # These take distances from a token's place in the cache, and not from its position.
    places_matter = model.config.model_type in ("gpt_neo", "mpt") or getattr(model.config, "alibi", False)
    return has_plain_layers and not places_matter


def prefill_shared(model: Any, contexts: Sequence[Context]) -> Prefilled:
    """Computes the start that all contexts share once, and the rest in passes of similar lengths."""
    device = model.device
    shared = min((common_length(contexts[0][:-1], other[:-1]) for other in contexts[1:]), default=0)
    shared = shared if shared >= _LEAST_PREFIX else 0
    prefix = forward(model, *left_padded([contexts[0][:shared]], device), None) if shared else None

    order = sorted(range(len(contexts)), key=lambda row: len(contexts[row]))
    rests, parts = [contexts[row][shared:] for row in order], []
    for batch in _passes(rests) if device.type == "cpu" else [rests]:
        ids, mask = left_padded(batch, device)
        cache = copy.deepcopy(prefix.cache) if prefix else None
        if cache is not None:
            cache.batch_repeat_interleave(len(batch))
        parts.append(forward(model, ids, torch.nn.functional.pad(mask, (shared, 0), value=1), cache))
    return _joined(parts, torch.tensor(order, device=device).argsort())


def _passes(contexts: list[Context]) -> Iterator[list[Context]]:
    batch: list[Context] = []
    for context in contexts:
        if sum(map(len, batch)) >= _PASS_TOKENS:
            yield batch
            batch = []
        batch.append(context)
    yield batch


def _joined(parts: list[Prefilled], rows: Tensor) -> Prefilled:
    """One batch, with its rows in this order."""
    width = max(part.mask.shape[1] for part in parts)

    def join(tensors: list[Tensor], axis: int) -> Tensor:
        later_axes = (0, 0) * (-axis - 1)
        padded = [torch.nn.functional.pad(t, (*later_axes, width - t.shape[axis], 0)) for t in tensors]
        return torch.cat(padded)[rows]

    cache = parts[0].cache
    for layers in zip(*(part.cache.layers for part in parts), strict=True):
        layers[0].keys = join([layer.keys for layer in layers], -2)
        layers[0].values = join([layer.values for layer in layers], -2)
    return Prefilled(cache, join([part.mask for part in parts], -1), torch.cat([part.logits for part in parts])[rows])
