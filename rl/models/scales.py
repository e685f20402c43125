"""Which stored tensors make each plain one. It reads only the files' headers, and refuses whatever it would guess."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rl.core.errors import UserError
from rl.models import hub
from rl.models.quantised import MX_BLOCK, REMEDY, Quantisation

Shape = tuple[int, ...]

_FP8 = ("F8_E4M3", "F8_E5M2")
_FP4_PAIRS = ("U8", "I8")
_EXPONENTS = ("U8", "F8_E8M0")
_PLAIN = ("F64", "F32", "F16", "BF16", "I64", "I32", "BOOL")
# These scale activations and the KV cache, which training does not quantise.
_UNNEEDED = re.compile(r"(^|[._])(input_scale|input_scale_ub|activation_scale)$|\.(q|k|v|kv|prob|output)_scale$")
_PART_OF_A_FORMAT = re.compile(
    r"_scale_inv$|_proj_(scale|scales|blocks)$|\.(qweight|pre_quant_scale)$"
    r"|\.weight_(scale|scale_2|packed|zero_point|g_idx|global_scale)$"
)


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file."""

    name: str
    file: Path
    dtype: str
    shape: Shape


@dataclass(frozen=True)
class Source:
    """What a plain tensor is made from. Without `scales`, it is `values` as they are."""

    name: str
    values: Stored
    scales: Stored | None = None
    block: tuple[int, int] = (1, 1)
    """The rows and columns that each scale covers. The last blocks may be cut short."""
    grid: Shape = ()
    """The scales' shape, with as many dimensions as the values have."""

    @property
    def is_fp4(self) -> bool:
        return self.scales is not None and self.values.dtype in _FP4_PAIRS

    @property
    def is_in_groups(self) -> bool:
        """As gpt-oss stores experts: [experts, outputs, groups of 32 inputs, 16 bytes]."""
        return self.is_fp4 and self.values.name.endswith("_blocks")

    @property
    def elements(self) -> int:
        return math.prod(self.values.shape) * (2 if self.is_fp4 else 1)


def stored_in(folder: Path) -> dict[str, Stored]:
    """Only the files that transformers would load, since Mistral's folders hold a second copy."""
    tensors = {}
    for file in (folder / name for name in hub.weight_files(folder)) if hub.has_weights(folder) else ():
        try:
            with safe_open(file, "numpy") as shard:
                for name in shard.keys():  # noqa: SIM118  It is no dictionary.
                    header = shard.get_slice(name)
                    tensors[name] = Stored(name, file, header.get_dtype(), tuple(header.get_shape()))
        except SafetensorError as error:
            raise UserError(f"model: {file} is damaged: {error}\nDownload or save the model again.") from error
    return tensors


def require_unquantised(folder: Path) -> None:
    """For a folder that declares no quantisation. transformers would cast its values, and drop their scales."""
    for tensor in stored_in(folder).values():
        if tensor.dtype.startswith(("F8", "F4")) or _PART_OF_A_FORMAT.search(tensor.name):
            raise UserError(
                f"model: {folder} holds quantised tensors, such as {tensor.name} ({tensor.dtype}), but its config.json "
                "has no quantization_config.\nRestore the published config.json, or name the unquantised model."
            )


def sources_in(folder: Path, quantisation: Quantisation) -> list[Source]:
    stored = stored_in(folder)
    if not stored:
        raise UserError(f"model: {folder} is quantised, but has no complete safetensors weights.\n{REMEDY}")
    scaled = [_scaled(tensor, stored, quantisation) for tensor in stored.values()]
    sources = [source for source in scaled if source]
    used = {part.name for source in sources for part in (source.values, source.scales) if part}
    for tensor in stored.values():
        if tensor.name in used or _UNNEEDED.search(tensor.name):
            continue
        if tensor.dtype not in _PLAIN or _PART_OF_A_FORMAT.search(tensor.name):
            raise _unreadable(tensor, quantisation, "belongs to no pair of quantised values and their scales")
        sources.append(Source(tensor.name, tensor))
    return sources


def _scaled(values: Stored, stored: dict[str, Stored], quantisation: Quantisation) -> Source | None:
    """None unless these are quantised values whose scales are there."""
    name = values.name.removesuffix("_blocks").removesuffix("_packed")
    # Despite the name, `scale_inv` multiplies, as all the others do.
    names = f"{name}_scale_inv", f"{name}_scale", f"{name}_scales", f"{name.removesuffix('.weight')}.scale"
    scales = next((stored[candidate] for candidate in names if candidate in stored), None)
    if scales is None or values.dtype not in _FP8 + _FP4_PAIRS:
        return None
    shape, blocks = values.shape, quantisation.blocks
    if values.dtype in _FP4_PAIRS:
        if scales.dtype not in _EXPONENTS:
            raise _unreadable(values, quantisation, "is neither FP8 nor MXFP4")
        if values.name.endswith("_blocks"):
            if len(shape) != 4 or shape != (*scales.shape, MX_BLOCK[1] // 2):
                raise _unreadable(values, quantisation, f"does not fit its scales, of shape {scales.shape}")
            return Source(name, values, scales)
        shape, blocks = (*shape[:-1], 2 * shape[-1]), frozenset([MX_BLOCK])
    grid = _grid(shape, scales.shape)
    block = _block(shape, grid, blocks)
    if block is None:
        raise _unreadable(values, quantisation, f"does not fit its scales, of shape {scales.shape}")
    return Source(name, values, scales, block, grid)


def _grid(shape: Shape, scales: Shape) -> Shape:
    if math.prod(scales) == 1:
        return (1,) * len(shape)
    if scales == shape[:1]:  # One for each output, or for each expert.
        return scales + (1,) * (len(shape) - 1)
    return scales


def _block(shape: Shape, grid: Shape, declared: frozenset[tuple[int, int]]) -> tuple[int, int] | None:
    """A block's size cannot be told from the grid, since a matrix need not be a whole number of blocks."""
    if len(shape) < 2 or len(grid) != len(shape) or (grid[:-2] != shape[:-2] and math.prod(grid) > 1):
        return None
    rows, columns = shape[-2:]
    undivided = [(rows, columns), (1, columns), (rows, 1)]
    for candidates in (undivided, declared):
        fitting = [(high, wide) for high, wide in candidates if (-(-rows // high), -(-columns // wide)) == grid[-2:]]
        if fitting:
            return fitting[0] if len(set(fitting)) == 1 else None
    return None


def _unreadable(tensor: Stored, quantisation: Quantisation, fault: str) -> UserError:
    return UserError(
        f"model: {tensor.file} is in a variant of {quantisation.name} that cannot be dequantised: "
        f"{tensor.name} ({tensor.dtype}, shape {tensor.shape}) {fault}.\nName the model's unquantised version."
    )
