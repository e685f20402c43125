"""The learner's files in a checkpoint: pieces of float32 tensors, which any number of ranks can read by range.

In format 2 each rank writes the flat pieces that it holds, in safetensors files, and then an index of them with
checksums. For any optimizer but plain AdamW, the index also describes its state. Format 1 has whole tensors and no
index, so each of its tensors is read as a single piece.
"""

import json
import math
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from pyarrow.fs import FileSelector
from torch import Tensor

from rl.core.buckets import filesystem_of, is_url, patiently
from rl.core.disk import sync
from rl.core.errors import RunError
from rl.weights.expert_adapters import from_peft_layout, own_names

FORMAT = 2
BLOCK_BYTES = 1 << 20
"""Each block has a checksum of its own, so that part of a piece can be verified without reading the rest."""
FILE_BYTES = 1 << 30
_FLOAT_BYTES = 4
_HEADER_LENGTH = struct.Struct("<Q")
_MOST_OPEN = 64
_UPLOAD_BYTES = 1 << 27
_PATIENCE_S = 3600.0

Index = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Piece:
    """Consecutive elements of a flattened tensor."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    start: int
    values: Tensor


class CheckpointWriter:
    """Writes one rank's files while training goes on. Where the host is short of memory, the caller waits instead."""

    def __init__(self, has_spare_memory: Callable[[], bool]) -> None:
        """It asks anew for each file, since the node's other ranks are saving too."""
        self.timeout_s = _PATIENCE_S
        self._closed = threading.Event()
        self._has_spare_memory = has_spare_memory
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: deque[Future[Any]] = deque()

    def write(
        self,
        location: Path | str,
        kinds: Mapping[str, Iterable[Piece]],
        rank: int,
        ranks: int,
        updates: int,
        optimizer: Index | None = None,
    ) -> None:
        """Returns when it has copied the pieces. The index is written last, and only if every file was."""
        folder = _Folder(location, self.timeout_s, self._closed)
        folder.create()
        files: dict[str, Future[Index]] = {}
        for kind, pieces in kinds.items():
            for number, copies in enumerate(_copied_by_file(pieces)):
                name = f"{kind}-{rank:03d}-{number:03d}.safetensors"
                files[name] = self._submit(_write_pieces, folder, name, copies)
        facts: Index = {"format": FORMAT, "ranks": ranks, "updates": updates, "block_bytes": BLOCK_BYTES}
        if optimizer:
            facts["optimizer"] = optimizer
        self._submit(_write_index, folder, _index_name(rank), facts, files)

    def is_done(self) -> bool:
        """Raises what a write has raised."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        return not self._pending

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown(cancel_futures=True)

    def _submit(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future = self._thread.submit(work, *arguments)
        self._pending.append(future)
        while self._pending and not self._has_spare_memory():
            self._pending.popleft().result(self.timeout_s)
        return future


@dataclass(frozen=True)
class _Stored:
    """Where a piece lies."""

    file: str
    offset: int
    """In bytes, from the beginning of the file."""
    shape: list[int]
    start: int
    count: int
    blocks: list[str] | None = None
    """Their checksums. Format 1 has none."""


class CheckpointReader:
    """Reads any range of a saved tensor, from whichever files hold it."""

    def __init__(self, location: Path | str, patience_s: float = _PATIENCE_S) -> None:
        self._folder = _Folder(location, patience_s)
        self._pieces: dict[tuple[str, str], list[_Stored]] = {}
        self._block_bytes = _FLOAT_BYTES  # Without checksums, no more than the wanted elements need be read.
        self._peft_names: dict[str, str] = {}
        """Format 1 has an adapter's factors for experts under peft's names, and in its layout."""
        self.updates = 0
        """How many the optimizer had made. With 0, only the weights were saved."""
        self.optimizer: str | None = None
        """Its name, unless it is plain AdamW."""
        self.optimizer_records: dict[str, Index] = {}
        """The structure of each tensor's state."""
        if self._folder.has("learner.json"):
            self._read_headers()
        else:
            self._read_indexes()

    @property
    def bytes_read(self) -> int:
        return self._folder.bytes_read

    def names(self, kind: str) -> list[str]:
        renamed = {in_peft: own for own, in_peft in self._peft_names.items()}
        return [renamed.get(name, name) for saved_kind, name in self._pieces if saved_kind == kind]

    def whole(self, kind: str, name: str) -> Tensor:
        if name in self._peft_names:
            return from_peft_layout(name, self.whole(kind, self._peft_names[name]), self._adapter_rank())
        shape = tuple(self._pieces_of(kind, name)[0].shape)
        return self.read(kind, name, shape, range(math.prod(shape))).view(shape)

    def read(self, kind: str, name: str, shape: tuple[int, ...], span: range) -> Tensor:
        """The elements `span` of the flattened tensor, which must have been saved with this shape."""
        if name in self._peft_names:
            return self.whole(kind, name).reshape(shape).flatten()[span.start : span.stop]
        values, found = np.empty(len(span), np.float32), 0
        for piece in self._pieces_of(kind, name):
            if tuple(piece.shape) != shape:
                raise RunError(
                    f"{self._folder}: {name} was saved with the shape {tuple(piece.shape)}, but the model's is "
                    f"{shape}.\nUse the model and the adapter's rank that the run began with."
                )
            start, stop = max(span.start, piece.start), min(span.stop, piece.start + piece.count)
            if start < stop:
                values[start - span.start : stop - span.start] = self._read_part(piece, start, stop)
                found += stop - start
        if found != len(span):
            raise self._folder.damaged(f"part of the {kind} of {name} is missing")
        return torch.from_numpy(values)

    def _adapter_rank(self) -> int:
        of_a_linear_layer = next(name for name in self.names("weights") if ".lora_A.default." in name)
        return self._pieces_of("weights", of_a_linear_layer)[0].shape[0]

    def _pieces_of(self, kind: str, name: str) -> list[_Stored]:
        if (kind, name) not in self._pieces:
            raise RunError(f"{self._folder} has no {kind} for {name}.\nUse the model that the run began with.")
        return self._pieces[kind, name]

    def _read_part(self, piece: _Stored, start: int, stop: int) -> np.ndarray:
        """Reads the whole blocks that the elements lie in, since nothing smaller can be verified."""
        size = self._block_bytes
        wanted = range((start - piece.start) * _FLOAT_BYTES, (stop - piece.start) * _FLOAT_BYTES)
        first, end = wanted.start // size, math.ceil(wanted.stop / size)
        length = min(end * size, piece.count * _FLOAT_BYTES) - first * size
        data = self._folder.read(piece.file, piece.offset + first * size, length)
        if piece.blocks is not None and _block_checksums(data, size) != piece.blocks[first:end]:
            raise self._folder.damaged(f"{piece.file} fails its checksum")
        return np.frombuffer(data, np.float32, stop - start, wanted.start - first * size)

    def _add(self, name: str, piece: _Stored) -> None:
        kind = piece.file.partition("-")[0]
        self._pieces.setdefault((kind, name), []).append(piece)

    def _read_indexes(self) -> None:
        first = self._folder.read_json(_index_name(0))
        self.updates, self._block_bytes = first["updates"], first["block_bytes"]
        others = [self._folder.read_json(_index_name(rank)) for rank in range(1, first["ranks"])]
        for index in (first, *others):
            if optimizer := index.get("optimizer"):
                self.optimizer = optimizer["name"]
                self.optimizer_records |= optimizer["tensors"]
            for file, entry in index["files"].items():
                for name, place in entry["pieces"].items():
                    self._add(name, _Stored(file, **place))

    def _read_headers(self) -> None:
        """Format 1."""
        self.updates = self._folder.read_json("learner.json")["updates"]
        for file in self._folder.names():
            if not file.endswith(".safetensors"):
                continue
            (length,) = _HEADER_LENGTH.unpack(self._folder.read(file, 0, _HEADER_LENGTH.size))
            header = json.loads(self._folder.read(file, _HEADER_LENGTH.size, length))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                offset = _HEADER_LENGTH.size + length + entry["data_offsets"][0]
                self._add(name, _Stored(file, offset, entry["shape"], 0, math.prod(entry["shape"])))
        self._peft_names = {own: in_peft for in_peft, own in own_names(self.names("weights")).items()}


class _Folder:
    """On a disk, or in an object store, whose outages are waited out."""

    def __init__(self, location: Path | str, patience_s: float, give_up: threading.Event | None = None) -> None:
        self._location, self._patience_s, self._give_up = location, patience_s, give_up
        self._filesystem, self._path = filesystem_of(location)
        self._open: dict[str, Any] = {}
        self.bytes_read = 0

    def __str__(self) -> str:
        return str(self._location)

    def create(self) -> None:
        if not is_url(self._location):  # An object store has no folders.
            Path(self._path).mkdir(parents=True, exist_ok=True)

    def has(self, name: str) -> bool:
        return self._patiently(lambda: self._filesystem.get_file_info(f"{self._path}/{name}")).is_file

    def names(self) -> list[str]:
        found = self._patiently(lambda: self._filesystem.get_file_info(FileSelector(self._path)))
        return sorted(info.base_name for info in found)

    def write(self, name: str, parts: list[bytes | memoryview]) -> None:
        self._patiently(lambda: self._stream(name, parts))
        if not is_url(self._location):
            sync(Path(self._path, name))

    def read(self, name: str, offset: int, length: int) -> bytes:
        file = self._file(name)
        if offset + length > file.size():
            raise self.damaged(f"{name} is cut short")
        self.bytes_read += length
        return self._patiently(lambda: file.read_at(length, offset))

    def read_json(self, name: str) -> Index:
        try:
            return json.loads(self.read(name, 0, self._file(name).size()))
        except ValueError as error:
            raise self.damaged(f"{name} cannot be read") from error

    def damaged(self, fault: str) -> RunError:
        return RunError(f"The checkpoint {self} is damaged: {fault}.\nRestore it from a copy, or delete it.")

    def _patiently(self, work: Callable[[], T]) -> T:
        return patiently(self._location, work, self._patience_s, self._give_up)

    def _stream(self, name: str, parts: list[bytes | memoryview]) -> None:
        with self._filesystem.open_output_stream(f"{self._path}/{name}", compression=None) as stream:
            queued = 0
            for block in (block for part in parts for block in _blocks(part, _UPLOAD_BYTES)):
                queued += stream.write(block)
                if queued >= _UPLOAD_BYTES:  # pyarrow would queue a copy of the whole file.
                    stream.flush()
                    queued = 0

    def _file(self, name: str) -> Any:
        """The last few stay open, since opening an object costs a request."""
        if name not in self._open:
            if len(self._open) == _MOST_OPEN:
                self._open.pop(next(iter(self._open))).close()
            try:
                self._open[name] = self._patiently(lambda: self._filesystem.open_input_file(f"{self._path}/{name}"))
            except FileNotFoundError as error:
                raise self.damaged(f"{name} is missing") from error
        return self._open[name]


def _index_name(rank: int) -> str:
    return f"rank-{rank:03d}.json"


def _copied_by_file(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Copies on the host, so that the optimizer may change the originals, about `FILE_BYTES` at a time."""
    copies: list[Piece] = []
    size = 0
    for piece in pieces:
        values = piece.values.detach().to("cpu", torch.float32, copy=True)
        copies.append(Piece(piece.name, piece.shape, piece.start, values))
        size += values.nbytes
        if size >= FILE_BYTES:
            yield copies
            copies, size = [], 0
    if copies:
        yield copies


def _write_pieces(folder: _Folder, name: str, pieces: list[Piece]) -> Index:
    """Returns the file's entry in the index. safetensors itself can only write to a disk, or make a second copy."""
    header = _safetensors_header(pieces)
    parts: list[bytes | memoryview] = [header]
    checksum, places, offset = xxhash.xxh3_128(header), {}, len(header)
    for piece in pieces:
        data = piece.values.numpy().data.cast("B")
        parts.append(data)
        checksum.update(data)
        places[piece.name] = {
            "offset": offset,
            "shape": piece.shape,
            "start": piece.start,
            "count": len(piece.values),
            "blocks": _block_checksums(data, BLOCK_BYTES),
        }
        offset += len(data)
    folder.write(name, parts)
    return {"bytes": offset, "checksum": checksum.hexdigest(), "pieces": places}


def _safetensors_header(pieces: list[Piece]) -> bytes:
    entries, offset = {}, 0
    for piece in pieces:
        end = offset + piece.values.nbytes
        entries[piece.name] = {"dtype": "F32", "shape": [len(piece.values)], "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)  # The format aligns its data so.
    return _HEADER_LENGTH.pack(len(text)) + text


def _write_index(folder: _Folder, name: str, facts: Index, files: dict[str, Future[Index]]) -> None:
    # One thread writes, in order, so these are all done.
    entries = {file: written.result(timeout=0) for file, written in files.items()}
    folder.write(name, [json.dumps(facts | {"files": entries}).encode()])


def _block_checksums(data: bytes | memoryview, size: int) -> list[str]:
    return [xxhash.xxh3_64_hexdigest(block) for block in _blocks(data, size)]


def _blocks(data: bytes | memoryview, size: int) -> list[memoryview]:
    view = memoryview(data)
    return [view[start : start + size] for start in range(0, len(view), size)]
