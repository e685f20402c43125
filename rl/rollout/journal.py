"""The file in which a group's finished calls are kept, so that it can be played again without sampling them.

Each line is a checksum and JSON. The first names the draw. Each of the others is a call, or says that an episode began
again. Contexts are not stored, only digests of them, so neither a prompt nor a tool's output reaches this file.
"""

import base64
import json
from array import array
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rl.core.disk import write_atomically
from rl.core.kept_sets import KeptSets
from rl.core.types import Draw
from rl.engine.protocol import Output

Row = dict[str, Any]
SUFFIX = ".calls"


@dataclass
class JournalledCall:
    """A finished call of one episode of the group."""

    episode: int
    key: str
    """What was asked: a digest of the context and the sampling, and how often the episode had asked the same."""
    seed: int
    overlapped: bool
    """Whether another call of the episode was in flight at the same time."""
    output: Row

    @classmethod
    def of(cls, episode: int, key: str, seed: int, overlapped: bool, output: Output) -> "JournalledCall":
        stored = dict(vars(output))
        if output.kept:
            stored["kept"] = [_to_text(output.kept.sizes.tobytes()), _to_text(output.kept.ids.tobytes())]
        if output.routes is not None:
            stored["routes"] = [output.routes.dtype.str, output.routes.shape, _to_text(output.routes.tobytes())]
        return cls(episode, key, seed, overlapped, stored)

    @property
    def versions(self) -> set[int]:
        return set(self.output["versions"])

    def to_output(self) -> Output:
        output = Output(**self.output)
        if self.output["kept"]:
            sizes, ids = (array("i", base64.b64decode(text)) for text in self.output["kept"])
            output.kept = KeptSets(sizes, ids)
        if self.output["routes"]:
            dtype, shape, text = self.output["routes"]
            output.routes = np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
        return output

    def to_line(self) -> bytes:
        return _line(vars(self))


class Header(NamedTuple):
    """Whose calls a file holds."""

    draw: Draw
    step: int
    """The step at which the group was first admitted, which set its temperature."""
    dropped: str | None = None
    """Why the group was not trained, in which case the file has no calls."""


class Found(NamedTuple):
    """What the driver needs to know about a file that an earlier start left."""

    path: Path
    header: Header
    versions: set[int]
    calls: int


class CarriedOver(NamedTuple):
    """About the file of a group's new attempt."""

    size: int
    discarded: set[int]
    """The episodes that had calls, none of which can be used."""


def fresh_start_line(episode: int) -> bytes:
    """Voids the episode's calls so far."""
    return _line({"episode": episode, "fresh_start": True})


def calls_by_episode(content: bytes) -> dict[int, list[JournalledCall]]:
    """In the order in which they finished."""
    episodes: dict[int, list[JournalledCall]] = defaultdict(list)
    for row in _rows(content):
        if "fresh_start" in row:
            episodes.pop(row["episode"], None)
        elif "episode" in row:
            episodes[row["episode"]].append(JournalledCall(**row))
    return dict(episodes)


def survey(folder: Path) -> list[Found]:
    """One file for each draw. It removes the others, which a kill can leave, and those without a whole header."""
    found: dict[Draw, Found] = {}
    for path in sorted(folder.glob(f"*{SUFFIX}"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
        content = path.read_bytes()
        first = next(_rows(content), None)
        if not first or Draw(*first["draw"]) in found:
            path.unlink()
            continue
        header = Header(Draw(*first["draw"]), first["step"], first["dropped"])
        calls = [call for own in calls_by_episode(content).values() for call in own]
        found[header.draw] = Found(path, header, set().union(*(call.versions for call in calls)), len(calls))
    return list(found.values())


def carry_over(earlier: Path | None, path: Path, header: Header, usable: Container[int]) -> tuple[bytes, CarriedOver]:
    """Makes the file of a new attempt, with each episode's calls up to the first of a version that is not `usable`.

    The earlier file is removed, so a worker that was given up for lost can add to neither.
    """
    source = path if path.exists() else earlier  # The writer may have died while it did this.
    episodes = calls_by_episode(source.read_bytes()) if source and source.exists() else {}
    lines, discarded = [_line(header._asdict())], set()
    for episode, calls in episodes.items():
        kept = list(takewhile(lambda call: all(version in usable for version in call.versions), calls))
        lines += [call.to_line() for call in kept]
        if not kept:
            discarded.add(episode)
    content = b"".join(lines)
    if len(lines) > 1:
        write_atomically(path, content)
    else:  # Most groups begin with nothing to lose, and need not wait for the disk.
        path.write_bytes(content)
    if earlier:
        earlier.unlink(missing_ok=True)
    return content, CarriedOver(len(content), discarded)


def write_at(path: Path, offset: int, lines: bytes) -> bool:
    """False if the file is no longer wanted. With an offset, a write that was cut short can simply be repeated.

    It does not wait for the disk. What a killed process has written survives, and a power cut only shortens the file.
    """
    try:
        file = path.open("r+b")
    except FileNotFoundError:
        return False
    with file:
        file.seek(offset)
        file.write(lines)
    return True


def _line(row: Row) -> bytes:
    text = json.dumps(row, separators=(",", ":")).encode()
    return b"%s %s\n" % (_checksum(text), text)


def _rows(content: bytes) -> Iterator[Row]:
    """Up to the first line that was cut off or damaged, since later calls may build on it."""
    for line in content.split(b"\n"):
        checksum, _, text = line.partition(b" ")
        if checksum != _checksum(text):
            return
        yield json.loads(text)


def _checksum(text: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(text).encode()


def _to_text(data: bytes) -> str:
    return base64.b64encode(data).decode()
