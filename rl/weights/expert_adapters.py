"""Adapters on stacked experts: which projections get one, and how peft names and lays out their factors."""

import re
from collections.abc import Collection
from typing import Any

from torch import Tensor

from rl.core.errors import UserError
from rl.models.experts import factor_names, projection_rank, projections, stacked_experts

_FACTOR = re.compile(r"(?P<experts>.+)\.lora_(?P<factor>[AB])_(?P<projection>\w+)")
_IN_PEFT = re.compile(r"(?P<experts>.+\.experts)(?P<inner>\.base_layer)?\.lora_(?P<factor>[AB])\.default\.weight")


def adapted_projections(model: Any, wanted: bool | str, targets: Collection[str]) -> list[str]:
    """`wanted` is `learner.lora.experts`, and `targets` are the kinds of linear layer that get an adapter."""
    stacked = list(stacked_experts(model).values())
    if wanted == "auto":
        return _implied_by(targets, model.config.model_type) if stacked else []
    if wanted and not stacked:
        raise UserError(
            f"learner.lora.experts: {model.config.model_type} has no stacked experts that can take an adapter.\n"
            "Set it to false."
        )
    return list(projections(stacked[0])) if wanted else []


def _implied_by(targets: Collection[str], model_type: str) -> list[str]:
    """As in peft, where the name of a feed-forward layer also means that layer in each expert."""
    from peft.utils.transformers_weight_conversion import _MODEL_TO_CONVERSION_PATTERN

    if _MODEL_TO_CONVERSION_PATTERN.get(model_type) != "qwen2_moe":
        return []
    layers_of = {"gate_up_proj": {"gate_proj", "up_proj"}, "down_proj": {"down_proj"}}
    return [projection for projection, layers in layers_of.items() if layers.issubset(targets)]


def peft_options(model: Any, adapted: list[str], rank: int, alpha: float) -> dict[str, Any]:
    """The arguments of peft's `LoraConfig` that describe adapters on these projections."""
    if not adapted:
        return {}
    module = next(iter(stacked_experts(model))).rpartition(".")[2]
    ranks = {rf".*\.{projection}": projection_rank(projection, rank) for projection in adapted}
    ranks = {pattern: own for pattern, own in ranks.items() if own != rank}
    return {
        "target_parameters": [f"{module}.{projection}" for projection in adapted],
        "rank_pattern": ranks,
        "alpha_pattern": {pattern: alpha * own / rank for pattern, own in ranks.items()},
    }


def peft_name(name: str, names: Collection[str]) -> str:
    """What peft calls one of an adapter's parameters, which are `names`."""
    found = _FACTOR.fullmatch(name)
    if not found:
        return name
    # peft wraps the experts once for each adapted weight, and the last one, `down_proj`, is outermost.
    is_wrapped = found["projection"] != "down_proj" and f"{found['experts']}.lora_A_down_proj" in names
    return f"{found['experts']}{'.base_layer' * is_wrapped}.lora_{found['factor']}.default.weight"


def own_names(peft_names: Collection[str]) -> dict[str, str]:
    """The reverse of `peft_name`, for those that belong to experts, in an adapter made with `experts: auto`."""
    adapts_down = any(".down_proj.lora_A." in name for name in peft_names)
    names = {}
    for found in filter(None, map(_IN_PEFT.fullmatch, peft_names)):
        a, b = factor_names("down_proj" if adapts_down and not found["inner"] else "gate_up_proj")
        names[found[0]] = f"{found['experts']}.{a if found['factor'] == 'A' else b}"
    return names


def to_peft_layout(name: str, tensor: Tensor) -> Tensor:
    """peft holds the experts' A as [experts * rank, inputs], and their B as [outputs, rank * experts]."""
    found = _FACTOR.fullmatch(name)
    if not found:
        return tensor
    return tensor.flatten(0, 1) if found["factor"] == "A" else tensor.permute(1, 2, 0).flatten(1).contiguous()


def from_peft_layout(name: str, tensor: Tensor, adapter_rank: int) -> Tensor:
    found = _FACTOR.fullmatch(name)
    if not found:
        return tensor
    rank = projection_rank(found["projection"], adapter_rank)
    if found["factor"] == "A":
        return tensor.unflatten(0, (-1, rank))
    return tensor.unflatten(1, (rank, -1)).permute(2, 0, 1)
