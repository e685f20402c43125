"""Attention over a prefix tree, registered with transformers. No mask of nodes by nodes is ever built."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rl.core.sequences import Path
from rl.learner.tree import Tree, build_tree

log = logging.getLogger(__name__)

NAME = "prefix_tree"
_QUERY_BLOCK = 128
_FLEX_BLOCK = 128
_NO_WINDOW = 1 << 30


class TreeAttention:
    """One tree's inputs on a device, and its masks, made once for each window and used by every layer."""

    def __init__(self, tree: Tree, device: torch.device, flex: bool) -> None:
        self._flex = flex
        # The GPU kernel works in whole blocks. A padding node is a root that sees only itself.
        size = -(-len(tree) // _FLEX_BLOCK) * _FLEX_BLOCK if self._flex else len(tree)
        padding = (0, size - len(tree))
        self.ids = torch.from_numpy(np.pad(tree.ids, padding)).to(device)
        self.positions = torch.from_numpy(np.pad(tree.positions, padding)).to(device)
        self._ends = torch.from_numpy(np.append(tree.ends, np.arange(len(tree), size) + 1)).to(device)
        self._masks: dict[int, Any] = {}
        self.windows: set[int | None] = set()
        """The sliding windows that layers asked for."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Shapes: [1, heads, nodes, head size]. A window is measured in positions, not nodes."""
        self.windows.add(window)
        window = window or _NO_WINDOW
        if window not in self._masks:
            self._masks[window] = self._block_mask(window) if self._flex else self._blocks(window, query.dtype)
        if self._flex:
            return _compiled_flex()(
                query, key, value, _soft_cap(cap), self._masks[window], scale=scale, enable_gqa=True
            )
        # One gather and one split for all blocks, since the gradient of each is as large as its input.
        seen, counts, biases = self._masks[window]
        if len(biases) > 1:
            key, value = key.index_select(2, seen), value.index_select(2, seen)
        blocks = zip(query.split(_QUERY_BLOCK, 2), key.split(counts, 2), value.split(counts, 2), biases, strict=True)
        outputs = [_attend(*block, scale, cap) for block in blocks]
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def _visibility(self, window: int) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
        ends, positions = self._ends, self.positions
        span = torch.tensor(window, device=ends.device)  # A tensor, so that one kernel serves every window.

        def visible(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (positions[query] - positions[key] < span)

        return visible

    def _blocks(self, window: int, dtype: torch.dtype) -> tuple[Tensor, list[int], list[Tensor]]:
        """A block of queries sees only itself and the ancestors of its first node."""
        nodes = torch.arange(len(self.ids), device=self.ids.device)
        visible, seen, biases = self._visibility(window), [], []
        for index, queries in enumerate(nodes.split(_QUERY_BLOCK)):
            start = index * _QUERY_BLOCK
            seen.append(torch.cat([nodes[:start][self._ends[:start] > start], queries]))
            mask = visible(None, None, queries[:, None], seen[-1][None, :])
            biases.append(torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf))
        return torch.cat(seen), [len(keys) for keys in seen], biases

    def _block_mask(self, window: int) -> BlockMask:
        """Which blocks of keys each block of queries sees in part, or in full, from the blocks' extremes."""
        ends, positions = self._ends.view(-1, _FLEX_BLOCK), self.positions.view(-1, _FLEX_BLOCK)
        key = torch.arange(len(ends), device=ends.device)
        query = key[:, None]
        nearest = positions.amin(1)[:, None] - positions.amax(1)
        farthest = positions.amax(1)[:, None] - positions.amin(1)
        some = (key <= query) & (ends.amax(1) > query * _FLEX_BLOCK) & (nearest < window)
        full = (key < query) & (ends.amin(1) >= (query + 1) * _FLEX_BLOCK) & (farthest < window)
        lists = []
        for chosen in (some & ~full, full):
            order = chosen.int().argsort(dim=1, descending=True, stable=True)
            lists += [chosen.sum(dim=1).int()[None, None], order.int()[None, None]]
        counts, indices, full_counts, full_indices = lists
        return BlockMask.from_kv_blocks(
            counts, indices, full_counts, full_indices, _FLEX_BLOCK, self._visibility(window)
        )


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap is None:
        return scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=True)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.tanh(query @ key.mT * (scale / cap)) * cap + bias
    return scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype) @ value


@functools.cache
@torch.enable_grad()
def flex_works(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int, cap: float | None
) -> bool:
    """Whether the GPU kernel compiles for these heads, and agrees with plain blocks in output and gradient."""
    ids = np.zeros((3, 3 * _FLEX_BLOCK + 1), np.int32)
    ids[1, 2 * _FLEX_BLOCK :], ids[2, _FLEX_BLOCK:] = 1, 2
    tree, random = build_tree([Path(row, np.ones(1, np.int32)) for row in ids]), torch.Generator().manual_seed(0)
    shapes = [(1, len(tree), count, size) for count in (heads, key_heads, key_heads)]
    inputs = [
        torch.randn(shape, generator=random).to(device, dtype).transpose(1, 2).requires_grad_() for shape in shapes
    ]

    def run(flex: bool) -> list[Tensor]:
        query, key, value = inputs
        output = TreeAttention(tree, device, flex)(query, key, value, size**-0.5, 200, cap)
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    try:
        error = max(
            float((a - b).detach().norm() / b.detach().norm()) for a, b in zip(run(True), run(False), strict=True)
        )
    except Exception:
        log.warning("FlexAttention does not compile here, so attention runs in slower blocks.", exc_info=True)
        return False
    if not error < 0.03:
        log.warning("FlexAttention is off by %.3f here, so attention runs in slower blocks.", error)
    return error < 0.03


@functools.cache
def _compiled_flex() -> Any:
    # Past the limit, torch would quietly fall back to attention that is quadratic in memory.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(flex_attention)


@functools.cache
def _soft_cap(cap: float | None) -> Any:
    return None if cap is None else lambda score, *_: torch.tanh(score / cap) * cap


def _forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: TreeAttention | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    if tree is None or any(other.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention uses sinks or a position bias, or takes no extra arguments")
    output = tree(query, key, value, scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _forward)
