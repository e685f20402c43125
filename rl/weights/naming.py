"""Which of a transformers model's tensors travel, and under which names."""

from typing import Any

import torch

from rl.weights.layout import Layout


def trained_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    """A tied head is the embedding itself, so it is listed once."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def full_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    """Under ZeRO-3 a parameter is empty between uses, and remembers its shape as `ds_shape`."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def layout_of(model: Any, dtype: torch.dtype) -> Layout:
    return Layout.of(((name, full_shape(p)) for name, p in trained_parameters(model).items()), dtype)


def skeleton(config: Any) -> Any:
    """The model without storage: its names and shapes."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)
