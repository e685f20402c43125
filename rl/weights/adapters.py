"""LoRA through peft. The adapter sits beside the base weights, which are never written to."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save_file
from torch import Tensor, nn

from rl.core.errors import UserError, nearest

if TYPE_CHECKING:
    from rl.config.recipe import LoraConfig

# Routers of experts, and heads. Engines apply no adapter to these.
_NEVER = {"lm_head", "gate", "router"}
FILE = "adapter_model.safetensors"


def peft_config(model: Any, lora: "LoraConfig", base: str | None = None) -> Any:
    """For a model that has no adapter yet."""
    import peft
    from transformers.pytorch_utils import Conv1D

    layers = {
        name.rpartition(".")[2]: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and _NEVER.isdisjoint(name.split("."))
    }
    linear = sorted(layers)
    for target in lora.targets:
        if target not in linear:
            raise UserError(f"learner.lora.targets: the model has no linear layer {target}. {nearest(target, linear)}")
    return peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.targets or linear,
        fan_in_fan_out=isinstance(layers[linear[0]], Conv1D),
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
    )


def add_adapter(model: Any, config: Any) -> None:
    """Afterwards only the adapter is trained, and so only the adapter travels."""
    import peft

    peft.inject_adapter_in_model(config, model)


def adapter_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def without_adapter(model: nn.Module) -> Iterator[None]:
    """The base model, which makes a second copy needless as the reference."""
    layers = adapter_layers(model).values()
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def merged_weight(layer: Any) -> Tensor:
    """A new tensor, added in float32 and rounded once."""
    base = layer.base_layer.weight
    delta = layer.lora_B["default"].weight.float() @ layer.lora_A["default"].weight.float() * layer.scaling["default"]
    return (base.float() + (delta.T if layer.fan_in_fan_out else delta)).to(base.dtype).detach()


def stored_name(name: str) -> str:
    """peft's name in a file for an adapter's parameter."""
    return f"base_model.model.{name.replace('.default.', '.')}"


def write_adapter(folder: Path, config: Any, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """In peft's format, which vLLM reads too."""
    folder.mkdir(parents=True, exist_ok=True)
    config.save_pretrained(str(folder))
    named = {stored_name(name): tensor.to("cpu", copy=True) for name, tensor in tensors}
    save_file(named, path := folder / FILE)
    path.chmod(folder.stat().st_mode & 0o666)
