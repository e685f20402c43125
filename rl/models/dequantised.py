"""A plain copy of a quantised model, made once on each machine. The learner, the engines and the export all read it."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from huggingface_hub import constants
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rl.core.errors import UserError
from rl.models import hub
from rl.models.quantised import MODELOPT_FILE, Quantisation, read_settings
from rl.models.scales import Source, Stored, sources_in

log = logging.getLogger(__name__)

_SHARD_BYTES = 2 << 30
_LOCK_TIMEOUT_S = 4 * 3600
_DTYPES = {"float32": torch.float32, "float16": torch.float16}
_NOT_LINKED = ("config.json", MODELOPT_FILE, "params.json")


def plain_copy(folder: Path, quantisation: Quantisation) -> Path:
    """The copy's folder. It appears whole or not at all, and processes that ask at once wait for the first."""
    copy = Path(constants.HF_ASSETS_CACHE) / "inflight" / "dequantised" / _fingerprint(folder)
    try:
        if not copy.is_dir():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(copy.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S):
                if not copy.is_dir():
                    _write_atomically(folder, quantisation, copy)
        _link_small_files(folder, copy)
    except Timeout as error:
        raise UserError(
            f"model: another process has been dequantising {folder} for hours.\nEnd it, and start again."
        ) from error
    except OSError as error:
        raise UserError(
            f"model: the dequantised copy of {folder} cannot be written: {error}\n"
            "Set HF_ASSETS_CACHE to a folder that you can write to, on a disk with room."
        ) from error
    return copy


def _fingerprint(folder: Path) -> str:
    """Weights that are saved again under the same names get another copy."""
    files = [folder / name for name in hub.weight_files(folder)] if hub.has_weights(folder) else []
    states = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    described = json.dumps([str(folder.resolve()), read_settings(folder / "config.json"), states])
    return hashlib.sha256(described.encode()).hexdigest()[:24]


def _write_atomically(folder: Path, quantisation: Quantisation, copy: Path) -> None:
    sources, config = sources_in(folder, quantisation), read_settings(folder / "config.json")
    parts = [config, config.get("text_config") or {}]
    declared = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    dtype = _DTYPES.get(next(filter(None, declared), ""), torch.bfloat16)
    for part in parts:
        part.pop("quantization_config", None)

    partial = copy.with_suffix(".partial")
    if partial.exists():  # A killed process left it.
        shutil.rmtree(partial)
    _require_room(folder, copy.parent, sum(source.elements for source in sources) * dtype.itemsize)
    log.info("Dequantising %s from %s into %s", folder, quantisation.name, copy)
    partial.mkdir()
    try:
        _write_weights(partial, sources, dtype)
        (partial / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        partial.rename(copy)
    finally:
        if partial.exists():
            shutil.rmtree(partial)


def _require_room(folder: Path, cache: Path, needed: int) -> None:
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise UserError(
            f"model: the dequantised copy of {folder} needs {needed / 1e9:.1f} GB, but {cache} has "
            f"{free / 1e9:.1f} GB free.\nFree some space, or set HF_ASSETS_CACHE to a folder on a larger disk."
        )


def _write_weights(folder: Path, sources: list[Source], dtype: torch.dtype) -> None:
    files: dict[str, str] = {}
    for number, shard in enumerate(_shards(sources, dtype), 1):
        path = folder / f"model-{number:05d}.safetensors"
        save_file({source.name: _plain(source, dtype) for source in shard}, path, metadata={"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors would leave it readable by its owner alone.
        files |= {source.name: path.name for source in shard}
    (folder / hub.INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=1))


def _shards(sources: list[Source], dtype: torch.dtype) -> Iterator[list[Source]]:
    """Only one is in memory at a time."""
    shard: list[Source] = []
    size = 0
    for source in sources:
        if shard and size + source.elements * dtype.itemsize > _SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard.append(source)
        size += source.elements * dtype.itemsize
    yield shard


def _link_small_files(folder: Path, copy: Path) -> None:
    """As links, so that a template or a setting that the user changes needs no new copy."""
    for file in folder.iterdir():
        is_weights = ".safetensors" in file.name or file.suffix in (".bin", ".pt", ".pth")
        link = copy / file.name
        if not (is_weights or file.name in _NOT_LINKED or file.name.startswith(".") or link.is_symlink()):
            with FileLock(copy.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S):
                if not link.is_symlink():
                    link.symlink_to(folder.resolve() / file.name)


def _read(tensor: Stored) -> Tensor:
    with safe_open(tensor.file, "pt") as shard:
        return shard.get_tensor(tensor.name)


def _plain(source: Source, dtype: torch.dtype) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    values = _read(source.values)
    if source.scales is None:
        return values
    scales = _read(source.scales)
    if source.is_in_groups:
        return convert_moe_packed_tensors(values, scales.view(torch.uint8), dtype=dtype, rows_per_chunk=1 << 20)
    # A byte is the exponent of a power of two.
    factors = scales.view(torch.float8_e8m0fnu).float() if scales.dtype == torch.uint8 else scales.float()
    matrices = values.reshape(-1, *values.shape[-2:])
    grids = factors.reshape(-1, *source.grid[-2:]).expand(len(matrices), -1, -1)
    # An expert at a time, since all of a layer's experts in float32 may not fit in memory.
    plain = [_scaled(source, matrix, grid).to(dtype) for matrix, grid in zip(matrices, grids, strict=True)]
    return torch.stack(plain).reshape(*values.shape[:-1], -1)


def _scaled(source: Source, matrix: Tensor, grid: Tensor) -> Tensor:
    """transformers' own function divides a matrix evenly among its scales, which misreads a short last block."""
    numbers = _unpacked(matrix) if source.is_fp4 else matrix.float()
    rows, columns = (torch.arange(size) // step for size, step in zip(numbers.shape, source.block, strict=True))
    return numbers * grid[rows][:, columns]


def _unpacked(pairs: Tensor) -> Tensor:
    """Each byte holds two FP4 numbers, the first in its low half."""
    from transformers.integrations.mxfp4 import FP4_VALUES

    pairs = pairs.view(torch.uint8).int()
    return torch.tensor(FP4_VALUES)[torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)]
