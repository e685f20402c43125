"""A transformers model's layers, run over a prefix tree."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rl.learner import attention
from rl.learner.kernels import Blocks, Flash, Flex, Kernel
from rl.learner.transfer import to_device
from rl.learner.tree import Tree
from rl.models.families import family_of


class Backbone(nn.Module):
    """A model's layers, without its head. Uses plain padded sequences where a tree would be wrong."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.config = model.config.get_text_config()
        self.family = family_of(self.config)
        self.shares_prefixes = False
        self.kernels: set[type[Kernel]] = set()
        """The fast ones that have passed their trial."""
        self._native = "eager" if self.family.attention_cap else model.config._attn_implementation

    def use_trees(self, share: bool) -> None:
        self.shares_prefixes = share
        self.model.set_attn_implementation(attention.NAME if share else self._native)

    def _kernel_for(self, tree: Tree) -> type[Kernel]:
        if Flash in self.kernels and not tree.branches:
            return Flash
        return Flex if Flex in self.kernels else Blocks

    def forward(self, tree: Tree) -> Tensor:
        """The last hidden state of each node that predicts a target."""
        device, wanted = self.model.get_input_embeddings().weight.device, tree.predictions.nodes
        if not self.shares_prefixes:
            # Padding comes last, so no causal layer lets it reach a real token, recurrent ones included.
            lengths = np.diff(tree.bounds)
            is_real = np.arange(lengths.max()) < lengths[:, None]
            ids = np.zeros(is_real.shape, np.int64)
            ids[is_real] = tree.ids
            hidden = self.model.base_model(input_ids=to_device(ids, device), use_cache=False).last_hidden_state
            return hidden.flatten(0, 1).index_select(0, to_device(np.flatnonzero(is_real)[wanted], device))
        nodes = attention.TreeAttention(tree, device, self._kernel_for(tree))
        output = self.model.base_model(
            input_ids=nodes.ids[None], position_ids=nodes.positions[None], use_cache=False, tree=nodes
        )
        if not nodes.windows or (self._has_windows() and list(nodes.windows) == [None]):
            raise NotImplementedError("its layers do not pass their attention, or its window, to transformers")
        return output.last_hidden_state.squeeze(0).index_select(0, to_device(wanted, device))

    def _has_windows(self) -> bool:
        kinds = getattr(self.config, "layer_types", None)
        return "sliding_attention" in kinds if kinds else bool(getattr(self.config, "sliding_window", None))

    def tree_obstacle(self) -> str | None:
        """What in the architecture rules a tree out, as far as its configuration tells."""
        kinds = set(getattr(self.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if kinds or getattr(self.model, "_is_stateful", False):
            return f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers"
        if not self.model._supports_attention_backend:
            return "it has its own attention code"
        return None

    def checkpoint_activations(self) -> None:
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
        # A layer checkpoints only in training mode. Its children stay out of it, so dropout stays off.
        for module in self.model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.training = True
