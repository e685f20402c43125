"""torch.compile, as the learner uses it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config as shapes

Compiler = Callable[[Any], Any]


def for_any_size(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiled once for tensors of all sizes, since no two trees are alike."""
    compiled = torch.compile(function, dynamic=True, **options)

    # Set at each call, because torch keeps these for each thread, and a GPU's backward pass has its own.
    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        with (
            # Floats would become tensors, which FlexAttention refuses. Past the limit, torch stops compiling.
            torch._dynamo.config.patch(specialize_float=True, recompile_limit=64),
            # Two sizes that happen to be equal in a trial would be taken to be equal always.
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return compiled(*arguments, **named)

    return call
