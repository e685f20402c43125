"""How a folder says that its weights are quantised, and whether they can be made plain for training."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODELOPT_FILE = "hf_quant_config.json"
REMEDY = "Name the model's unquantised version, or one in FP8 or MXFP4."

_PLAIN_METHODS = {"fp8": "FP8", "fbgemm_fp8": "FP8", "mxfp8": "MXFP8", "mxfp4": "MXFP4"}
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
MX_BLOCK = (1, 32)


@dataclass(frozen=True)
class Quantisation:
    """A format of stored weights."""

    name: str
    is_readable: bool
    blocks: frozenset[tuple[int, int]] = frozenset()
    """The rows and columns that share a scale, beside whole tensors and single channels."""


def quantisation_of(folder: Path) -> Quantisation | None:
    """From the configuration alone, so that a model is refused before its weights are downloaded."""
    settings = _declared(folder)
    if not settings:
        return None
    method = str(settings.get("quant_method") or _method_of_unnamed(settings)).lower()
    if method in _PLAIN_METHODS:
        block = settings.get("weight_block_size") or (MX_BLOCK if method.startswith("mx") else None)
        return Quantisation(_PLAIN_METHODS[method], True, frozenset([(block[0], block[1])] if block else []))
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method == "modelopt":
        algorithm = settings.get("quant_algo") or settings.get("quantization", {}).get("quant_algo")
        return Quantisation(f"ModelOpt {algorithm}", algorithm in _MODELOPT_FP8)
    return Quantisation(method, False)


def _declared(folder: Path) -> dict[str, Any] | None:
    config = read_settings(folder / "config.json")
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if settings or not (folder / MODELOPT_FILE).is_file():
        return settings
    return read_settings(folder / MODELOPT_FILE) | {"quant_method": "modelopt"}


def read_settings(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _method_of_unnamed(settings: dict[str, Any]) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in settings:
        return "modelopt"
    return f"{settings['bits']}-bit integers" if "bits" in settings else "an unnamed method"


def _compressed_tensors(settings: dict[str, Any]) -> Quantisation:
    if settings.get("transform_config"):  # The weights are right only for rotated inputs.
        return Quantisation("compressed-tensors with transforms", False)
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return Quantisation("compressed-tensors with sparse storage", False)
    names, blocks = set(), set()
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights")
        if not weights:
            continue
        name = _name_of_scheme(weights)
        if name not in ("FP8", "MXFP4"):
            return Quantisation(f"compressed-tensors {name}", False)
        names.add(name)
        if weights.get("strategy") == "block":
            blocks.add(tuple(weights["block_structure"]))
        if weights.get("strategy") == "group":
            blocks.add((1, weights["group_size"]))
    return Quantisation(" ".join(["compressed-tensors", *sorted(names)]), True, frozenset(blocks))


def _name_of_scheme(weights: dict[str, Any]) -> str:
    bits = weights.get("num_bits", 8)
    if weights.get("type") != "float":
        return f"INT{bits}"
    if not weights.get("symmetric", True):
        return f"asymmetric FP{bits}"
    if bits == 4:
        return "MXFP4" if weights.get("group_size") == MX_BLOCK[1] else "NVFP4"
    return f"FP{bits}"
