"""Three ways to attend over a prefix tree. None builds a mask of nodes by nodes.

Each is made for one tree and one sliding window, and then used by every layer. Queries, keys and values are
[1, heads, nodes, head size], and so is the result. A window is measured in positions, not nodes. So is a chunk,
outside which a query sees nothing. A sink is one more score for each head, which takes weight and gives no value.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from rl.learner.compiler import for_any_size
from rl.learner.transfer import to_device
from rl.learner.tree import Tree

BLOCK = 128
NO_WINDOW = 1 << 30


class Blocks:
    """Each block of queries against itself and the ancestors of its first node. It runs anywhere."""

    def __init__(
        self, tree: Tree, window: int, device: torch.device, dtype: torch.dtype, chunk: int = NO_WINDOW
    ) -> None:
        seen, self._biases = [], []
        visible = _visibility(tree, _horizons(tree, window, chunk), device)
        for start in range(0, len(tree), BLOCK):
            queries = np.arange(start, min(start + BLOCK, len(tree)))
            ancestors = np.flatnonzero(tree.ends[:start] > start)
            keys = to_device(np.append(ancestors, queries), device)
            mask = visible(None, None, keys[len(ancestors) :, None], keys[None, :])
            self._biases.append(torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf))
            seen.append(keys)
        self._seen, self._counts = torch.cat(seen), [len(keys) for keys in seen]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None, sinks: Tensor | None
    ) -> Tensor:
        if len(self._biases) == 1:
            return _attend(query, key, value, self._biases[0], scale, cap, sinks)
        # One gather and one split for all blocks, since the gradient of each is as large as its input.
        keys, values = (tensor.index_select(2, self._seen).split(self._counts, 2) for tensor in (key, value))
        blocks = zip(query.split(BLOCK, 2), keys, values, self._biases, strict=True)
        outputs = [_attend(*block, scale, cap, sinks).transpose(1, 2) for block in blocks]
        return torch.cat(outputs, dim=1).transpose(1, 2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    if cap is None and sinks is None:
        return scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=True)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    products = query @ key.mT
    scores = (products * scale if cap is None else torch.tanh(products * (scale / cap)) * cap) + bias
    output = scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype) @ value
    return output if sinks is None else _drained(output, scores.float().logsumexp(dim=-1), sinks)


def _drained(output: Tensor, log_total: Tensor, sinks: Tensor) -> Tensor:
    """The output with a sink in the softmax, from that without. `log_total` is the log of the softmax's denominator."""
    kept = torch.sigmoid(log_total - sinks.float()[:, None])
    return output * kept.unsqueeze(-1).to(output.dtype)


class Flex:
    """FlexAttention, for GPUs. The tree must fill whole blocks."""

    def __init__(
        self, tree: Tree, window: int, device: torch.device, dtype: torch.dtype, chunk: int = NO_WINDOW
    ) -> None:
        lists = []
        for chosen in visible_blocks(tree, window, chunk):
            first_the_chosen = np.argsort(~chosen, axis=1, kind="stable")
            for array in (chosen.sum(axis=1), first_the_chosen):
                lists.append(to_device(array.astype(np.int32), device)[None, None])
        counts, indices, full_counts, full_indices = lists
        self.mask = BlockMask.from_kv_blocks(
            counts, indices, full_counts, full_indices, BLOCK, _visibility(tree, _horizons(tree, window, chunk), device)
        )

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None, sinks: Tensor | None
    ) -> Tensor:
        inputs = map(_by_node, (query, key, value))
        result = compiled_flex()(*inputs, _soft_cap(cap), self.mask, scale, sinks is not None)
        return result if sinks is None else _drained(result[0], result[1], sinks)


def _by_node(tensor: Tensor) -> Tensor:
    """[1, nodes, heads, size], dense, and no view. torch would compile anew for each layout and each view's base."""
    dense = tensor.transpose(1, 2).contiguous()
    return torch.ops.aten._unsafe_view(dense, dense.shape)


def _flex(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: BlockMask, scale: float, with_total: bool
) -> Any:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    attend = functools.partial(flex_attention, query, key, value, score_mod, mask, scale=scale, enable_gqa=True)
    if not with_total:
        return attend()
    output, extras = attend(return_aux=AuxRequest(lse=True))
    return output, extras.lse


def _horizons(tree: Tree, window: int, chunk: int) -> np.ndarray:
    """The first position that is too far from each key."""
    return np.minimum(tree.positions + window, (tree.positions // chunk + 1) * chunk)


def visible_blocks(tree: Tree, window: int, chunk: int = NO_WINDOW) -> tuple[np.ndarray, np.ndarray]:
    """Which blocks of keys each block of queries sees in part, and which in full, from the blocks' extremes."""
    ends, positions = tree.ends.reshape(-1, BLOCK), tree.positions.reshape(-1, BLOCK)
    key = np.arange(len(ends))
    query = key[:, None]
    horizons = _horizons(tree, window, chunk).reshape(-1, BLOCK)
    any_in_reach = positions.min(axis=1)[:, None] < horizons.max(axis=1)
    all_in_reach = positions.max(axis=1)[:, None] < horizons.min(axis=1)
    some = (key <= query) & (ends.max(axis=1) > query * BLOCK) & any_in_reach
    full = (key < query) & (ends.min(axis=1) >= (query + 1) * BLOCK) & all_in_reach
    return some & ~full, full


@functools.cache
def compiled_flex() -> Any:
    # As one graph, or a part that torch cannot compile would run with memory quadratic in the nodes.
    return for_any_size(_flex, fullgraph=True)


@functools.cache
def _soft_cap(cap: float | None) -> Any:
    return None if cap is None else lambda score, *_: torch.tanh(score / cap) * cap


def _visibility(tree: Tree, too_far: np.ndarray, device: torch.device) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
    # As a tensor, the horizons let one kernel serve every window and chunk.
    arrays = tree.ends, tree.positions, too_far
    ends, positions, horizons = (to_device(array.astype(np.int32), device) for array in arrays)

    def visible(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] < horizons[key])

    return visible


class Flash:
    """Variable-length flash attention, for GPUs. The tree must have no branches, and the scores no cap or sink."""

    def __init__(
        self, tree: Tree, window: int, device: torch.device, dtype: torch.dtype, chunk: int = NO_WINDOW
    ) -> None:
        # Each chunk is a sequence of its own.
        bounds = np.append(np.flatnonzero(tree.positions % chunk == 0), len(tree))
        self._bounds = to_device(bounds.astype(np.int32), device)
        self._longest = int(np.diff(bounds).max())
        self._reach = (window - 1 if window < self._longest else -1, 0)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None, sinks: Tensor | None
    ) -> Tensor:
        if cap is not None or sinks is not None:
            raise NotImplementedError("flash attention has no cap on its scores, and no sinks")
        by_node = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        bounds, longest = self._bounds, self._longest
        output = _varlen()(*by_node, bounds, bounds, longest, longest, scale=scale, window_size=self._reach)
        return output.transpose(0, 1).unsqueeze(0)


@functools.cache
def _varlen() -> Callable[..., Any]:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 takes fewer key heads than query heads without being told.
    must_be_told = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return functools.partial(varlen_attn, enable_gqa=True) if must_be_told else varlen_attn


Kernel = Blocks | Flex | Flash
