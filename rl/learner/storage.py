"""Whole tensors in safetensors shards. Each rank writes a share, and any number of ranks can read them."""

import copy
import itertools
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rl.models.files import ModelFiles, classifier_of, end_of_turn, pad_id
from rl.weights.naming import published_form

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


def write_shards(
    folder: Path,
    stem: str,
    tensors: Iterable[tuple[str, Tensor]],
    write: Callable[[Path, dict[str, Tensor]], None] = write_shard,
) -> dict[str, str]:
    """Writes this rank's share of `tensors`, which every rank passes alike. Returns each name's file."""
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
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


def write_model(
    folder: Path, model: Any, source: ModelFiles, tensors: Iterable[tuple[str, Tensor]], reward_kind: str | None = None
) -> None:
    """A folder that transformers and vLLM load, with the tokenizer and chat template of `source`."""
    kept = model.state_dict().keys()
    buffers = ((name, buffer) for name, buffer in model.named_buffers() if name in kept)
    files = write_shards(folder, "model", published_form(model, itertools.chain(tensors, buffers)))
    if torch.distributed.get_rank() != 0:
        return
    if len(set(files.values())) == 1:
        (folder / next(iter(files.values()))).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    config, tokenizer = copy.deepcopy(model.config), source.tokenizer()
    if reward_kind:
        config.architectures, config.num_labels = [classifier_of(config)], 1
        config.reward_kind, config.pad_token_id = reward_kind, pad_id(config, tokenizer)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    generation = source.folder() / "generation_config.json"
    settings = json.loads(generation.read_text()) if generation.is_file() else {}
    listed = settings.get("eos_token_id", tokenizer.eos_token_id)
    if end_of_turn(tokenizer) not in (None, *(listed if isinstance(listed, list) else [listed])):
        settings["eos_token_id"] = source.stop_ids(tokenizer)  # It was trained to stop there.
    if settings:
        (folder / generation.name).write_text(json.dumps(settings, indent=2) + "\n")
