"""Writing and reading the files of `episodes/` and `eval_episodes/`, in either format."""

import zlib
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import pydantic_core

from rl.core.types import Rollout
from rl.runs.storage.calls import compact_calls, expand_calls, full_calls
from rl.runs.storage.files import read_lines, to_json
from rl.runs.storage.records import episode_body

Row = dict[str, Any]

_BLOCK_BYTES = 1 << 22
_THREADS = 4


def read_episodes(path: Path, with_context_ids: bool = True) -> Iterator[Row]:
    """The same rows from either format: each call has its whole context."""
    for row in read_lines(path):
        if "calls" in row:  # A method of the user's own may write any rows.
            row["calls"] = expand_calls(row["calls"], with_context_ids)
        yield row


def write_episodes(file: BinaryIO, episodes: Iterable[tuple[Row, Rollout]], compact: bool) -> None:
    """Adds a line for each rollout, after what the step made of it.

    Blocks are compressed side by side. Each is a gzip member, and readers take several members for one stream.
    """
    with ThreadPoolExecutor(_THREADS, "gzip") as pool:
        waiting: deque[Future[bytes]] = deque()
        for block in _blocks(piece for head, rollout in episodes for piece in _line(head, rollout, compact)):
            waiting.append(pool.submit(zlib.compress, block, level=1, wbits=31))
            if len(waiting) > _THREADS:
                file.write(waiting.popleft().result())
        file.writelines(compressed.result() for compressed in waiting)


def _blocks(pieces: Iterable[bytes]) -> Iterator[bytearray]:
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_BYTES:
            yield block
            block = bytearray()
    yield block


def _line(head: Row, rollout: Rollout, compact: bool) -> Iterator[bytes]:
    """In pieces, because the full line of a long episode takes tens of megabytes."""
    yield to_json(head | episode_body(rollout)).removesuffix("}").encode() + b', "calls": ['
    for position, call in enumerate((compact_calls if compact else full_calls)(rollout.episode.calls)):
        yield (b"," if position else b"") + _encoded(call)
    yield b"]}\n"


def _encoded(call: Row) -> bytes:
    """pydantic writes numbers several times as fast as the standard library."""
    call = {name: value.tolist() if isinstance(value, array) else value for name, value in call.items()}
    try:
        return pydantic_core.to_json(call, ensure_ascii=True, inf_nan_mode="null", fallback=str)
    except pydantic_core.PydanticSerializationError:  # It refuses half a surrogate pair, which a tool may return.
        return to_json(call).encode()
