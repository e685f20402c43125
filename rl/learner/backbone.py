"""A transformers model's layers, run over a prefix tree."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rl.learner import attention
from rl.learner.experts import group_products
from rl.learner.kernels import Blocks, Flash, Flex, Kernel
from rl.learner.mixers import Rows, mixers_of
from rl.learner.parallel.sequence import ALONE, RowShare
from rl.learner.routing import Replay
from rl.learner.transfer import to_device
from rl.learner.tree import Tree
from rl.models.families import family_of
from rl.models.files import head_shapes

# Kinds in a configuration's `layer_types`.
_ATTENDING = {"full_attention", "sliding_attention", "chunked_attention"}
_MIXING = {"linear_attention", "conv", "hybrid"}
_BY_TOKEN = {"mlp", "moe"}


class Backbone(nn.Module):
    """A model's layers, without its head. Uses plain padded sequences where a tree would be wrong."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.group = ALONE
        """The ranks that share each tree."""
        self.config = model.config.get_text_config()
        self.family = family_of(self.config)
        self.shares_prefixes = False
        self.kernels: set[type[Kernel]] = set()
        """The fast ones that have passed their trial."""
        self.mixers = mixers_of(model)
        self.layout = Rows
        """How the mixers get a tree's paths. Only a trial may make it `Packed`."""
        self.replay = Replay()
        """It does nothing until it is attached to the model."""
        group_products(model, False)  # Until they have passed their trial.
        self.has_sinks = any("sink" in name for name, _ in model.named_parameters())
        self._kinds: list[str] = list(getattr(self.config, "layer_types", None) or ())
        self._native = "eager" if self.family.attention_cap else model.config._attn_implementation

    def use_trees(self, share: bool) -> None:
        self.shares_prefixes = share
        self.model.set_attn_implementation(attention.NAME if share else self._native)
        for module in filter(attention.tunes_temperature, self.model.modules()):
            module.attn_temperature_tuning = not share

    @property
    def _decoder(self) -> Any:
        # Where a model misnames its base, transformers takes the whole for it, head included.
        base = self.model.base_model
        return getattr(base, "model", base) if base is self.model else base

    def _kernel_for(self, tree: Tree) -> type[Kernel]:
        if Flash in self.kernels and not tree.branches:
            return Flash
        return Flex if Flex in self.kernels else Blocks

    def forward(self, tree: Tree) -> Tensor:
        """The last hidden state of each node that predicts a target, or of this rank's `RowShare` of them."""
        device = self.model.get_input_embeddings().weight.device
        if not self.shares_prefixes:
            return self._plain_forward(tree, device)
        layout = self.layout if self.mixers else None
        nodes = attention.TreeAttention(tree, device, self._kernel_for(tree), layout, self.group)
        with self.replay.following(nodes.tree.routes_of(nodes.own), device):
            output = self._decoder(
                input_ids=nodes.ids[None], position_ids=nodes.positions[None], use_cache=False, tree=nodes
            )
        self._require_every_layer_used(nodes)
        rows = RowShare(tree.predictions, self.group)
        hidden = output.last_hidden_state.squeeze(0).index_select(0, to_device(rows.held(nodes.own), device))
        return rows.deal(hidden, nodes.own)

    def _plain_forward(self, tree: Tree, device: torch.device) -> Tensor:
        # Padding comes last, so no causal layer lets it reach a real token, recurrent ones included.
        lengths = np.diff(tree.bounds)
        is_real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(is_real.shape, np.int64)
        ids[is_real] = tree.ids
        with self.replay.following(tree.routes_of(is_real), device):
            hidden = self._decoder(input_ids=to_device(ids, device), use_cache=False).last_hidden_state
        wanted = np.flatnonzero(is_real)[tree.predictions.nodes]
        return hidden.flatten(0, 1).index_select(0, to_device(wanted, device))

    def _require_every_layer_used(self, nodes: attention.TreeAttention) -> None:
        """The comparison at start-up is shorter than any window, and could miss a small leak in bfloat16."""
        has_windows = (
            "sliding_attention" in self._kinds if self._kinds else getattr(self.config, "sliding_window", None)
        )
        if not nodes.windows or (has_windows and not any(window for window, _ in nodes.windows)):
            raise NotImplementedError("its layers do not pass their attention, or its window, to transformers")
        if "chunked_attention" in self._kinds and not any(chunk for _, chunk in nodes.windows):
            raise NotImplementedError("its attention layers do not tell which of them work in chunks")
        if nodes.rows and nodes.rows.uses != len(self.mixers):
            raise NotImplementedError("its recurrent layers take no extra arguments")

    def tree_obstacle(self) -> str | None:
        """What in the architecture rules a tree out, as far as its configuration and modules tell."""
        unknown = set(self._kinds) - _ATTENDING - _MIXING - _BY_TOKEN
        if unknown:
            return f"it has {', '.join(sorted(unknown))} layers"
        if not self._knows_all_that_mixes():
            return "it has recurrent layers of a kind that the learner cannot run over a tree"
        if self.mixers and not set(self._kinds) & {*_ATTENDING, "hybrid"}:
            return "all of its layers are recurrent, so a tree would save nothing"
        # Hybrid models leave the first flag unset, because it also speaks for their recurrent layers.
        if not (self.model._supports_attention_backend or (self.mixers and self.model._can_set_attn_implementation())):
            return "it has its own attention code"
        if self.mixers and self.group.size > 1:
            return "its recurrent layers need a whole sequence on one rank"
        for heads, _, _ in head_shapes(self.config):
            if heads % self.group.size:
                return f"its {heads} attention heads cannot be divided by {self.group.size}"
        return None

    def _knows_all_that_mixes(self) -> bool:
        inside = {part for mixer in self.mixers for part in mixer.module.modules()}
        if any(isinstance(module, nn.Conv1d) and module not in inside for module in self.model.modules()):
            return False
        if getattr(self.model, "_is_stateful", False) and not self.mixers:
            return False
        return len(self.mixers) == sum(kind in _MIXING for kind in self._kinds)

    def checkpoint_activations(self) -> None:
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
        # A layer checkpoints only in training mode. Its children stay out of it, so dropout stays off.
        for module in self.model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.training = True
