"""What the writer does with packed groups. It only adds to files that the driver has made, and may have removed."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rl.core.groups import Summarised, pack_and_summarise, unpack
from rl.core.types import Rollout, Task
from rl.runs.storage.episodes import write_episodes
from rl.runs.storage.pending import decode_group, encode_group

Packed = bytes | Path
"""A group, or the file in which it was set aside."""


class GroupLines(NamedTuple):
    """What the driver adds to a group's lines: its task's data, and the start of each line."""

    data: str
    """As JSON, since the writer loads no plugin, and so could not unpickle one's objects."""
    heads: list[dict[str, Any]]


def add_lines(path: Path, compact: bool, lines: list[GroupLines], groups: Iterable[Packed]) -> tuple[int, int]:
    """Returns how many tokens the calls hold, each with its whole context, and how many of those are distinct."""
    whole = distinct = 0

    def episodes() -> Iterator[tuple[dict[str, Any], Rollout]]:
        nonlocal whole, distinct
        for (data, heads), group in zip(lines, groups, strict=True):
            for head, rollout in zip(heads, _unpacked(group, Task("", [], json.loads(data))), strict=True):
                for view in (call.view for call in rollout.episode.calls):
                    whole += view.length
                    distinct += view.new_length
                yield head, rollout

    with _at_end(path) as file:
        write_episodes(file, episodes(), compact)
    return whole, distinct


def add_pending(path: Path, groups: Iterable[Packed]) -> list[tuple[int, int]]:
    """Returns where each group starts in the file, and its size."""
    with _at_end(path) as file:
        return [(file.tell(), file.write(encode_group(_unpacked(group)))) for group in groups]


def read_pending(path: Path, start: int, size: int) -> Summarised:
    with path.open("rb") as file:
        file.seek(start)
        return pack_and_summarise(decode_group(file.read(size)))


def _unpacked(group: Packed, task: Task | None = None) -> list[Rollout]:
    return unpack(group.read_bytes() if isinstance(group, Path) else group, task)


@contextmanager
def _at_end(path: Path) -> Iterator[BinaryIO]:
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        yield file
        file.flush()
        os.fsync(file.fileno())
