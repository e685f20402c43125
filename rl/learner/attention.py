"""Attention over a prefix tree, registered with transformers."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from rl.learner.kernels import BLOCK, NO_WINDOW, Blocks, Kernel
from rl.learner.mixers import Rows
from rl.learner.parallel.sequence import ALONE, SequenceGroup
from rl.learner.transfer import to_device
from rl.learner.tree import Tree

NAME = "prefix_tree"


class TreeAttention:
    """One tree's inputs on a device, and its masks, made once for each window and used by every layer."""

    def __init__(
        self,
        tree: Tree,
        device: torch.device,
        kernel: type[Kernel] = Blocks,
        layout: type[Rows] | None = None,
        group: SequenceGroup = ALONE,
    ) -> None:
        self._kernel, self._group = kernel, group
        self.tree = tree.padded(_padded_size(len(tree), kernel, group.size))
        self.own = group.share(len(self.tree))
        """The nodes that this rank runs through the layers."""
        self.ids = to_device(self.tree.ids[self.own], device)
        self.positions = to_device(self.tree.positions[self.own], device)
        self.rows = layout(tree, len(self.tree), device) if layout else None
        """The tree's paths, for a model with recurrent layers."""
        self.windows: dict[tuple[int | None, int | None], Kernel] = {}
        """A kernel for each sliding window and size of chunk that layers asked for."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        cap: float | None,
        chunk: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if (window, chunk) not in self.windows:
            kernel = self._kernel(self.tree, window or NO_WINDOW, query.device, query.dtype, chunk or NO_WINDOW)
            self.windows[window, chunk] = kernel
        query, key, value = (self._group.split_heads(tensor) for tensor in (query, key, value))
        if sinks is not None:
            sinks = sinks[self._group.share(len(sinks))]
        return self._group.split_nodes(self.windows[window, chunk](query, key, value, scale, cap, sinks))


def _padded_size(nodes: int, kernel: type[Kernel], ranks: int) -> int:
    """Ranks need equal slices, and the fast kernels whole blocks."""
    unit = ranks
    if kernel is not Blocks:
        unit = math.lcm(BLOCK, ranks)
        nodes = max(nodes, 2 * BLOCK)  # torch would compile once more for a single block.
    return math.ceil(nodes / unit) * unit


# Compiled layers stop here and go on afterwards, so that their code does not depend on the tree or its kernel.
@torch.compiler.disable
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
    s_aux: Tensor | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    if tree is None or other.get("position_bias") is not None:
        raise NotImplementedError("its attention uses a position bias, or takes no extra arguments")
    if tunes_temperature(module):
        query = (query * _temperature(module, tree.positions)[:, None]).to(query.dtype)
    scale = scaling or query.shape[-1] ** -0.5
    output = tree(query, key, value, scale, sliding_window, softcap, _chunk_of(module), s_aux)
    return output.transpose(1, 2).contiguous(), None


def _chunk_of(module: Any) -> int | None:
    """transformers puts chunks only in the mask, which a tree replaces, so the layer does not name them."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None) or ()
    if "chunked_attention" in kinds and kinds[module.layer_idx] == "chunked_attention":
        return module.config.attention_chunk_size
    return None


def tunes_temperature(module: Any) -> bool:
    """Whether it is an attention layer without rotary embeddings, which sharpens its scores as the position grows.

    transformers takes a token's place in its row for that position, so in a tree the factor is applied here instead.
    """
    is_tunable = hasattr(module, "attn_temperature_tuning") and not module.use_rope
    return is_tunable and bool(module.config.attn_temperature_tuning)


def _temperature(module: Any, positions: Tensor) -> Tensor:
    return 1 + module.attn_scale * ((positions + 1) // module.floor_scale).float().log1p()


AttentionInterface.register(NAME, _forward)
