"""Recurrent and convolutional layers inside a prefix tree: linear attention, Mamba and short convolutions.

Such a *mixer* carries state from each token to the next, so it would run across a tree's branches. It gets each path
from a root to a leaf as a sequence of its own, and each node then takes its output from one of the paths through it.
The rest of the model still computes a node once.
"""

import functools
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rl.learner.transfer import to_device
from rl.learner.tree import Tree


class Rows:
    """The paths as rows of a batch. Padding comes last, where no causal layer lets it reach a real token."""

    def __init__(self, tree: Tree, size: int, device: torch.device) -> None:
        """`size` counts the tree's nodes and any that attention added as padding."""
        self._lengths = np.array([len(path) for path in tree.paths])
        self._device = device
        self.uses = 0
        """How many mixers of the model have run over them."""
        nodes, is_real = self._lay_out(np.concatenate(tree.paths))
        places = np.zeros(size, np.int64)
        places[nodes[is_real]] = np.flatnonzero(is_real)
        self._shape, self._nodes, self._places = (
            nodes.shape,
            to_device(nodes.ravel(), device),
            to_device(places, device),
        )

    def _lay_out(self, joined: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The node at each place of the mixer's input, and which places are not padding."""
        is_real = np.arange(self._lengths.max()) < self._lengths[:, None]
        nodes = np.zeros(is_real.shape, np.int64)
        nodes[is_real] = joined
        return nodes, is_real

    def _boundaries(self, mixer: nn.Module) -> dict[str, Tensor]:
        return {}

    def mix(self, mixer: nn.Module, hidden: Tensor, **arguments: Any) -> Tensor:
        """The mixer's output at each node. It is called once, since under ZeRO-3 each call is a collective."""
        paths = hidden.squeeze(0).index_select(0, self._nodes).unflatten(0, self._shape)
        output = type(mixer).forward(mixer, paths, **arguments | self._boundaries(mixer))
        if not isinstance(output, Tensor):
            raise NotImplementedError("its recurrent layers return more than their output")
        return output.flatten(0, 1).index_select(0, self._places).unsqueeze(0)


class Packed(Rows):
    """The paths end to end, with their boundaries. Only fused kernels heed those: plain torch would leak state."""

    def _lay_out(self, joined: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return joined[None], np.ones((1, len(joined)), bool)

    @functools.cached_property
    def _path_of_token(self) -> Tensor:
        return to_device(np.arange(len(self._lengths), dtype=np.int32).repeat(self._lengths)[None], self._device)

    @functools.cached_property
    def _bounds(self) -> Tensor:
        return to_device(np.append(0, self._lengths.cumsum()).astype(np.int32), self._device)

    def _boundaries(self, mixer: nn.Module) -> dict[str, Tensor]:
        """causal-conv1d and mamba-ssm read `seq_idx`, and flash-linear-attention reads the bounds."""
        kind: type = type(mixer)
        name = _name_of_bounds(kind)
        return {"seq_idx": self._path_of_token} | ({name: self._bounds} if name else {})


@functools.cache
def _name_of_bounds(kind: type[nn.Module]) -> str | None:
    """Some mixers rename transformers' keyword for their kernel, and others hand on whatever they get."""
    parameters = inspect.signature(kind.forward).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return "cu_seq_lens_q" if "cu_seq_lens_q" in inspect.getsource(kind) else "cu_seqlens"


class Mixer:
    """Stands in for a mixer's `forward`. Outside a tree it changes nothing."""

    def __init__(self, layer: nn.Module, module: nn.Module) -> None:
        self.module = module
        self._rows: Rows | None = None
        module.forward = self._forward
        # Not every layer hands its keywords on to its mixer. The hook also runs when a layer is recomputed.
        layer.register_forward_pre_hook(self._note_rows, with_kwargs=True)

    def _note_rows(self, layer: nn.Module, arguments: Any, named: dict[str, Any]) -> None:
        self._rows = named["tree"].rows if "tree" in named else None

    def _forward(self, hidden_states: Tensor, *others: Any, **named: Any) -> Any:
        if self._rows is None:
            return type(self.module).forward(self.module, hidden_states, *others, **named)
        named.pop("tree", None)
        if others or any(isinstance(value, Tensor | tuple) for value in named.values()):
            raise NotImplementedError("its recurrent layers read more than the hidden states")
        self._rows.uses += 1
        return self._rows.mix(self.module, hidden_states, **named)


def mixers_of(model: nn.Module) -> list[Mixer]:
    """Found by their form: all of them begin with a short convolution along the sequence."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return [Mixer(layer, part) for layer in layers for part in layer.children() if _convolves(part)]


def _convolves(module: nn.Module) -> bool:
    return any(isinstance(child, nn.Conv1d) for child in module.children())
