"""Attention over a prefix tree, registered with transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from rl.learner.kernels import BLOCK, NO_WINDOW, Blocks, Kernel
from rl.learner.transfer import to_device
from rl.learner.tree import Tree

NAME = "prefix_tree"


class TreeAttention:
    """One tree's inputs on a device, and its masks, made once for each window and used by every layer."""

    def __init__(self, tree: Tree, device: torch.device, kernel: type[Kernel] = Blocks) -> None:
        if kernel is not Blocks:
            # torch would compile once more for a single block.
            tree = tree.padded(max(2, -(-len(tree) // BLOCK)) * BLOCK)
        self.tree, self._kernel = tree, kernel
        self.ids, self.positions = to_device(tree.ids, device), to_device(tree.positions, device)
        self.windows: dict[int | None, Kernel] = {}
        """A kernel for each sliding window that layers asked for."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        if window not in self.windows:
            self.windows[window] = self._kernel(self.tree, window or NO_WINDOW, query.device, query.dtype)
        return self.windows[window](query, key, value, scale, cap)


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
    **other: Any,
) -> tuple[Tensor, None]:
    if tree is None or any(other.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention uses sinks or a position bias, or takes no extra arguments")
    output = tree(query, key, value, scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _forward)
