"""Lets ZeRO-3 free the experts' weights between a layer's forward and backward passes.

ZeRO-3 frees a weight by emptying its parameter. Experts multiply by views of theirs, such as a transpose, and a view
that autograd saves would keep the gathered memory. So autograd saves where the view lies in the parameter instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl.models.experts import stacked_experts


class _View(NamedTuple):
    parameter: Tensor
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


def free_experts_between_passes(model: nn.Module) -> None:
    """Not with activation checkpointing, which saves nothing inside a layer, and whose own hooks these would hide."""
    for experts in stacked_experts(model).values():
        experts.forward = partial(_saving_views_by_place, experts.forward)


def _saving_views_by_place(forward: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
        return forward(*arguments, **options)


def _pack(tensor: Tensor) -> Tensor | _View:
    parameter = tensor if tensor._base is None else tensor._base
    if not hasattr(parameter, "ds_id"):
        return tensor.detach()  # An output that was saved as it is would refer to itself.
    return _View(parameter, tensor.size(), tensor.stride(), int(tensor.storage_offset() - parameter.storage_offset()))


def _unpack(saved: Tensor | _View) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    gathered = saved.parameter.data
    return gathered.as_strided(saved.size, saved.stride, gathered.storage_offset() + saved.offset)
