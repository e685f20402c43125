"""LoRA through peft. The adapter sits beside the base weights, which are never written to."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rl.core.errors import UserError, nearest
from rl.models.experts import add_factors, factor_names, has_factors, is_adapted, projections, stacked_experts
from rl.weights.expert_adapters import adapted_projections, from_peft_layout, peft_name, peft_options, to_peft_layout

if TYPE_CHECKING:
    from rl.config.learner import LoraConfig

# Routers of experts, and heads. Engines apply no adapter to these.
_NEVER = {"lm_head", "gate", "router"}
# Beside stacked experts, peft takes these names to mean the experts too, as they did before transformers 5.
_AMBIGUOUS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
_FILE = "adapter_model.safetensors"


def peft_config(model: Any, lora: "LoraConfig", base: str | None = None) -> Any:
    """For a model that has no adapter yet."""
    import peft
    from transformers.pytorch_utils import Conv1D

    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and _NEVER.isdisjoint(name.split("."))
    }
    by_kind = {name.rpartition(".")[2]: module for name, module in layers.items()}
    linear = sorted(by_kind)
    for target in lora.targets:
        if target not in linear:
            hint = nearest(target, linear)
            if target in _AMBIGUOUS and stacked_experts(model):
                hint = "Only its experts have one, so remove that target, and set learner.lora.experts=true."
            raise UserError(f"learner.lora.targets: the model has no linear layer {target}. {hint}")
    targets = lora.targets or linear
    on_experts = adapted_projections(model, lora.experts, targets)
    if stacked_experts(model):
        targets = sorted({_exact_target(name) for name in layers if name.rpartition(".")[2] in targets})
    return peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=targets,
        fan_in_fan_out=isinstance(by_kind[linear[0]], Conv1D),
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        **peft_options(model, on_experts, lora.rank, lora.alpha),
    )


def adapts_experts(model: Any, lora: "LoraConfig") -> bool:
    """For a model that has no adapter yet."""
    return bool(peft_config(model, lora).target_parameters)


def _exact_target(layer: str) -> str:
    parts = layer.split(".")
    return ".".join(parts[-2:]) if parts[-1] in _AMBIGUOUS else parts[-1]


def add_adapter(model: Any, config: Any) -> None:
    """Afterwards only the adapter is trained, and so only the adapter travels."""
    import peft

    on_linear_layers = dataclasses.replace(config, target_parameters=None, rank_pattern={}, alpha_pattern={})
    peft.inject_adapter_in_model(on_linear_layers, model)
    if config.target_parameters:
        adapted = [target.rpartition(".")[2] for target in config.target_parameters]
        for experts in stacked_experts(model).values():
            add_factors(experts, adapted, config.r, config.lora_alpha)


def adapter_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def without_adapter(model: nn.Module) -> Iterator[None]:
    """The base model, which makes a second copy needless as the reference."""
    _enable(model, False)
    try:
        yield
    finally:
        _enable(model, True)


def _enable(model: nn.Module, enabled: bool) -> None:
    for layer in adapter_layers(model).values():
        layer.enable_adapters(enabled)
    for experts in filter(is_adapted, stacked_experts(model).values()):
        experts.lora_enabled = enabled


class AdaptedWeight(NamedTuple):
    """A base weight with its adapter: of a linear layer, or of stacked experts."""

    base: Tensor
    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool

    def change(self) -> Tensor:
        """What the adapter adds to the base weight, in float32."""
        change = self.b.detach().float() @ (self.a.detach().float() * self.scale)
        return change.mT if self.is_transposed else change

    def merged(self) -> Tensor:
        """A new tensor, added in float32 and rounded once."""
        if self.base.dim() == 2:
            return (self.base.detach().float() + self.change()).to(self.base.dtype)
        merged = torch.empty_like(self.base)
        for expert, (base, a, b) in enumerate(zip(self.base, self.a, self.b, strict=True)):
            merged[expert] = self._replace(base=base, a=a, b=b).merged()  # A whole layer in float32 may not fit.
        return merged


def adapted_weights(model: nn.Module) -> dict[str, AdaptedWeight]:
    """By the names that they have in the model without an adapter."""
    weights = {}
    for name, layer in adapter_layers(model).items():
        a, b, scale = layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]
        weights[f"{name}.weight"] = AdaptedWeight(layer.base_layer.weight, a, b, scale, layer.fan_in_fan_out)
    for name, experts in stacked_experts(model).items():
        for projection in projections(experts):
            if not has_factors(experts, projection):
                continue
            base, a, b = (getattr(experts, part) for part in (projection, *factor_names(projection)))
            weights[f"{name}.{projection}"] = AdaptedWeight(base, a, b, experts.lora_scale, experts.is_transposed)
    return weights


def _stored_name(name: str, names: Collection[str]) -> str:
    """peft's name in a file for one of an adapter's parameters, which are `names`."""
    return f"base_model.model.{peft_name(name, names).replace('.default.', '.')}"


def write_adapter(folder: Path, config: Any, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """In peft's format, which vLLM reads too."""
    folder.mkdir(parents=True, exist_ok=True)
    config.save_pretrained(str(folder))
    copies = {name: to_peft_layout(name, tensor).to("cpu", copy=True) for name, tensor in tensors}
    save_file({_stored_name(name, copies): tensor for name, tensor in copies.items()}, path := folder / _FILE)
    path.chmod(folder.stat().st_mode & 0o666)


def read_adapter(folder: Path, names: Collection[str]) -> Iterator[Tensor]:
    """What `write_adapter` wrote under these names."""
    stored, rank = load_file(folder / _FILE), json.loads((folder / "adapter_config.json").read_text())["r"]
    return (from_peft_layout(name, stored[_stored_name(name, names)], rank) for name in names)
