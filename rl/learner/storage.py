"""Whole tensors: an exported model's shards, of which each rank writes a share, and the weights of a checkpoint."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from rl.learner.checkpoint_files import CheckpointReader

_SHARD_BYTES = 1 << 30


def _write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would leave it readable by its owner alone.


def rank_and_count() -> tuple[int, int]:
    """A process outside any learner writes alone."""
    if not torch.distributed.is_initialized():
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def write_shards(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """Writes this rank's share of `tensors`, which every rank passes alike. Returns each name's file."""
    rank, ranks = rank_and_count()
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    loads, shards = [0] * ranks, [0] * ranks
    held: dict[str, Tensor] = {}

    def flush() -> None:
        if held:
            _write_shard(folder / files[next(iter(held))], dict(held))
            held.clear()

    for name, tensor in tensors:
        owner = loads.index(min(loads))
        if loads[owner] // _SHARD_BYTES != shards[owner]:
            shards[owner] = loads[owner] // _SHARD_BYTES
            if owner == rank:
                flush()
        loads[owner] += tensor.nbytes
        files[name] = f"{stem}-{owner:03d}-{shards[owner]:03d}.safetensors"
        if owner == rank:
            held[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    flush()
    if ranks > 1:
        torch.distributed.barrier()
    return files


def saved_policy(folder: Path | str, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Tensors that the learner saved, in either format, by the model's own names for them."""
    saved = CheckpointReader(folder)
    return ((name, saved.whole("weights", f"policy.model.{name}")) for name in names)
