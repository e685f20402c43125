"""Experts whose weights transformers stacks in one tensor: how they multiply, and LoRA on them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

Product = Callable[[Tensor, Tensor], Tensor]
"""From rows that are sorted by expert, and weights of [experts, inputs, outputs]."""

_ALIGNMENT = 8  # Grouped products need rows of a multiple of 16 bytes.


def stacked_experts(model: nn.Module) -> dict[str, Any]:
    """The modules that go through transformers' interface for experts. Llama 4's, for one, do not."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_transposed")}


def projections(experts: Any) -> tuple[str, str]:
    """The names of its two stacked weights."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def factor_names(projection: str) -> tuple[str, str]:
    """Those of an adapter's A, [experts, rank, inputs], and B, [experts, outputs, rank], beside a stacked weight."""
    return f"lora_A_{projection}", f"lora_B_{projection}"


def is_adapted(experts: Any) -> bool:
    return hasattr(experts, "lora_scale")


def has_factors(experts: Any, projection: str) -> bool:
    return hasattr(experts, factor_names(projection)[0])


def projection_rank(projection: str, adapter_rank: int) -> int:
    """As in peft, two projections that are fused in one weight count as two."""
    return 2 * adapter_rank if projection == "gate_up_proj" else adapter_rank


def use_grouped_products(experts: Any, grouped: bool) -> None:
    """One product for all experts, or else a loop over them. It holds for every layer, as they share one `config`."""
    if is_adapted(experts):
        experts.config._experts_implementation = "adapted_grouped_mm" if grouped else "adapted_loop"
    else:
        experts.config._experts_implementation = "grouped_mm" if grouped else "eager"


def add_factors(experts: Any, adapted: list[str], adapter_rank: int, alpha: float) -> None:
    """Gives each expert an adapter of its own, initialised as peft does a linear layer's.

    peft's adapter for stacked weights adds B @ A to them in every pass, and so needs a gradient of their full size.
    """
    for projection in adapted:
        base, rank = getattr(experts, projection), projection_rank(projection, adapter_rank)
        count, outputs, inputs = getattr(base, "ds_shape", base.shape)  # Under ZeRO-3 it is empty between uses.
        if experts.is_transposed:
            inputs, outputs = outputs, inputs
        bound = 1 / math.sqrt(inputs)
        factors = base.new_empty(count, rank, inputs).uniform_(-bound, bound), base.new_zeros(count, outputs, rank)
        for name, factor in zip(factor_names(projection), factors, strict=True):
            experts.register_parameter(name, nn.Parameter(factor))
    experts.lora_scale, experts.lora_enabled = alpha / adapter_rank, True
    use_grouped_products(experts, False)


def _adapted_forward(grouped: bool, experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Takes [tokens, width], and each token's experts and their weights as [tokens, top_k]."""
    tokens, top_k = chosen.shape
    expert_of_row, order = chosen.flatten().sort(stable=True)
    # Not `bincount`, which would make the host wait for the device.
    numbers = torch.arange(experts.num_experts, device=chosen.device)
    ends = torch.searchsorted(expert_of_row, numbers, right=True, out_int32=True)
    product = functools.partial(_grouped, ends) if grouped else functools.partial(_looped, ends.tolist())

    up, down = projections(experts)
    rows = _project(experts, up, hidden.index_select(0, order // top_k), expert_of_row, product)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = _project(experts, down, rows, expert_of_row, product)
    by_token = rows.index_select(0, order.argsort()).view(tokens, top_k, -1)
    return (by_token * weights[:, :, None]).sum(dim=1).to(hidden.dtype)


def _project(experts: Any, projection: str, rows: Tensor, expert_of_row: Tensor, product: Product) -> Tensor:
    base = getattr(experts, projection)
    output = product(rows, base if experts.is_transposed else base.mT)
    if experts.has_bias:
        output = output + getattr(experts, f"{projection}_bias").index_select(0, expert_of_row)
    if not (experts.lora_enabled and has_factors(experts, projection)):
        return output
    a, b = (getattr(experts, name) for name in factor_names(projection))
    if spare := -a.shape[1] % _ALIGNMENT:
        a, b = nn.functional.pad(a, (0, 0, 0, spare)), nn.functional.pad(b, (0, spare))
    return output + product(product(rows, a.mT) * experts.lora_scale, b.mT)


def _grouped(ends: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return nn.functional.grouped_mm(rows, weights, offs=ends)


def _looped(ends: list[int], rows: Tensor, weights: Tensor) -> Tensor:
    return torch.cat([own @ weight for own, weight in zip(rows.tensor_split(ends[:-1]), weights, strict=True)])


ALL_EXPERTS_FUNCTIONS.register("adapted_grouped_mm", functools.partial(_adapted_forward, True))
ALL_EXPERTS_FUNCTIONS.register("adapted_loop", functools.partial(_adapted_forward, False))
