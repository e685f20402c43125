"""Attention for the transformers backend that decodes without copying the cache for each query head."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "grouped_sdpa"
# Some other models look for the name `sdpa`, and would skip their sparse mask under any other.
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


def use_grouped_decoding(model: Any) -> None:
    if model.config.model_type in _MODEL_TYPES:
        model.set_attn_implementation(_NAME)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    batch, heads, positions, width = query.shape
    if positions > 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # The query heads that share a key head pass as that head's positions.
    grouped = query.reshape(batch, key.shape[1], -1, width)
    output = torch.nn.functional.scaled_dot_product_attention(
        grouped, key, value, attention_mask, scale=options.get("scaling")
    )
    return output.reshape(batch, 1, heads, -1), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
