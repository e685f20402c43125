"""Which of a transformers model's tensors travel, and under which names."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from rl.models.loading import empty_decoder
from rl.weights.adapters import adapter_layers, add_adapter, peft_config
from rl.weights.layout import Layout

if TYPE_CHECKING:
    from rl.config.learner import LoraConfig


def trained_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    """A tied head is the embedding itself, so it is listed once."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def persistent_buffers(model: Any) -> dict[str, torch.Tensor]:
    """The buffers that are stored with the weights, such as the routing bias of DeepSeek-V3."""
    stored = model.state_dict(keep_vars=True).keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def streamed_buffers(model: Any) -> dict[str, torch.Tensor]:
    """vLLM's reload expects all that a checkpoint holds. An adapter travels alone."""
    return {} if adapter_layers(model) else persistent_buffers(model)


def streamed_tensors(model: Any) -> dict[str, torch.Tensor]:
    """All that an engine gets in an update."""
    return {**trained_parameters(model), **streamed_buffers(model)}


def full_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    """A divided parameter remembers it: as `ds_shape` under ZeRO-3, or by expert as `whole_shape`."""
    return tuple(getattr(parameter, "whole_shape", None) or getattr(parameter, "ds_shape", parameter.shape))


def layout_of(model: Any, dtype: torch.dtype) -> Layout:
    layout = Layout.of(((name, full_shape(p)) for name, p in trained_parameters(model).items()), dtype)
    # Last, because deltas take the width of an element from the first slot. Buffers do not change, so need none.
    for name, buffer in streamed_buffers(model).items():
        # A routing bias in bfloat16 would choose other experts.
        layout = layout.plus(name, buffer.shape, torch.float32 if buffer.is_floating_point() else buffer.dtype)
    return layout


def skeleton(config: Any, lora: "LoraConfig | None" = None) -> Any:
    """The model without storage or tower: its names and shapes."""
    model = empty_decoder(config)
    if lora:
        with torch.device("meta"):
            add_adapter(model, peft_config(model, lora))
    return model


def published_form(model: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Undoes what transformers fuses or renames on loading, such as experts. Files and vLLM expect this form."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, revert_weight_conversion

    converts = any(not isinstance(c, PrefixChange) for c in get_model_conversion_mapping(model, add_legacy=False))
    for name, tensor in tensors:
        yield from revert_weight_conversion(model, {name: tensor}).items() if converts else [(name, tensor)]
