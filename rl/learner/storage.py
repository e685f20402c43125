"""Whole tensors in safetensors shards. Each rank writes a share, and any number of ranks can read them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

_SHARD_BYTES = 1 << 30
_WRITE_TIMEOUT_S = 3600


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would leave it readable by its owner alone.


class BackgroundWriter:
    """Writes shards while training goes on. Where the host is short of memory, the caller waits for the disk."""

    def __init__(self, has_spare_memory: Callable[[], bool]) -> None:
        """It asks anew for each shard, since the node's other ranks are saving too."""
        self._has_spare_memory = has_spare_memory
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: deque[Future[None]] = deque()

    def write(self, path: Path, tensors: dict[str, Tensor]) -> None:
        self._pending.append(self._thread.submit(write_shard, path, tensors))
        while self._pending and not self._has_spare_memory():
            self._pending.popleft().result(_WRITE_TIMEOUT_S)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def is_done(self) -> bool:
        """Raises what a write has raised."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        return not self._pending


def rank_and_count() -> tuple[int, int]:
    """A process outside any learner writes alone."""
    if not torch.distributed.is_initialized():
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def write_shards(
    folder: Path,
    stem: str,
    tensors: Iterable[tuple[str, Tensor]],
    write: Callable[[Path, dict[str, Tensor]], None] = write_shard,
) -> dict[str, str]:
    """Writes this rank's share of `tensors`, which every rank passes alike. Returns each name's file."""
    rank, ranks = rank_and_count()
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    loads, shards = [0] * ranks, [0] * ranks
    held: dict[str, Tensor] = {}

    def flush() -> None:
        if held:
            write(folder / files[next(iter(held))], dict(held))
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


class ShardReader:
    """Reads saved tensors by name, whichever shard holds them."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._files: dict[str, Path] = {}
        for path in folder.glob(f"{stem}-*.safetensors"):
            with safe_open(path, "pt") as shard:
                self._files |= dict.fromkeys(shard.keys(), path)

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as shard:
            return shard.get_tensor(name)


def saved_policy(folder: Path, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Tensors that the learner saved, by the model's own names for them."""
    saved = ShardReader(folder, "weights")
    return ((name, saved[f"policy.model.{name}"]) for name in names)
