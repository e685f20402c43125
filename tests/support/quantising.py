"""Quantised checkpoints whose true values are known, written without any library's quantiser."""

import json
import math

import torch
from safetensors.torch import load_file, save_file

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def fp8(shape, block):
    """Random values, a scale for each block, and what they stand for."""
    values = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    grid = (*shape[:-2], *(math.ceil(size / step) for size, step in zip(shape[-2:], block, strict=True)))
    scales, true = (0.2 + torch.rand(grid)) / 1500, values.float()
    for row in range(grid[-2]):
        for column in range(grid[-1]):
            rows, columns = (slice(at * step, (at + 1) * step) for at, step in zip((row, column), block, strict=True))
            true[..., rows, columns] *= scales[..., row, column, None, None]
    return values, scales, true


def mxfp4(shape):
    """Bytes of two random numbers, an exponent for every 32 numbers, and what they stand for."""
    magnitudes, signs = torch.randint(8, shape), torch.randint(2, shape)
    exponents = torch.randint(-8, -4, (*shape[:-1], shape[-1] // 32))
    true = torch.tensor(E2M1)[magnitudes] * (1 - 2 * signs) * 2.0 ** exponents.repeat_interleave(32, dim=-1)
    codes = magnitudes + 8 * signs
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), (exponents + 127).to(torch.uint8), true


def declare(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def rewrite(folder, settings, replace):
    """`replace(name, shape)` gives a weight's stored tensors and true values, or None. Returns all true values."""
    torch.manual_seed(0)
    stored, true = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        parts, true[name] = replace(name, tensor.shape) or ({name: tensor}, tensor)
        stored |= parts
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    declare(folder, settings)
    return true


def to_block_fp8(folder, block=(48, 96)):
    """No matrix of the tiny models is a whole number of these blocks."""

    def replace(name, shape):
        if not name.endswith("_proj.weight"):
            return None
        values, scales, true = fp8(shape, block)
        return {name: values, f"{name}_scale_inv": scales}, true

    return rewrite(folder, {"quant_method": "fp8", "weight_block_size": block}, replace)


def to_mxfp4(folder):
    """As gpt-oss is published: the experts alone, transposed."""

    def replace(name, shape):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        pairs, exponents, true = mxfp4((shape[0], shape[2], shape[1]))
        return {f"{name}_blocks": pairs.unflatten(-1, (-1, 16)), f"{name}_scales": exponents}, true.mT

    return rewrite(folder, {"quant_method": "mxfp4"}, replace)
