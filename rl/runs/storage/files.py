"""Writing files so that a kill at any moment leaves something readable."""

import bisect
import gzip
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rl.core.disk import sync, write_atomically
from rl.core.errors import UserError


def replace_folder(partial: Path, path: Path) -> None:
    """At every moment `path` is whole or absent."""
    old = path.with_name(f".{path.name}.old")
    remove_folder(old)
    if path.exists():
        path.rename(old)
    partial.rename(path)
    sync(path.parent)
    remove_folder(old)


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The folder's entries that are named `step-NUMBER` and this suffix."""
    numbers = ((path.name.removeprefix("step-").removesuffix(suffix), path) for path in folder.glob(f"step-*{suffix}"))
    return {int(number): path for number, path in numbers if number.isdigit()}


def remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def to_json(value: Any, **options: Any) -> str:
    """A number that is not finite becomes null, at any depth, since JSON has no other way to write it."""
    try:
        return json.dumps(value, default=str, allow_nan=False, **options)
    except ValueError:  # Rare, so only then is the value gone through a second time.
        nulled = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
        return json.dumps(nulled, **options)


def to_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(to_json(row) + "\n" for row in rows)


def append_lines(path: Path, rows: Iterable[dict[str, Any]], durable: bool = False) -> None:
    with path.open("a") as file:
        file.write(to_lines(rows))
    if durable:
        sync(path)


def write_compressed(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, gzip.compress(to_lines(rows).encode(), compresslevel=1))


def append_compressed(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("ab") as file:
        file.write(gzip.compress(to_lines(rows).encode(), compresslevel=1))
    sync(path)


def cut_after_step(path: Path, step: int, rest: Path) -> None:
    """Moves the lines of later steps to `rest`, from a log whose steps never fall.

    It finds them by bisection, so a long log costs no more than a short one. A last line that was cut off is removed.
    """
    path.touch()
    with path.open("r+b") as file:

        def line_from(offset: int) -> tuple[int, bytes]:
            """The first line that starts at or after the offset, and where."""
            file.seek(max(0, offset - 1))
            if offset:
                file.readline()
            return file.tell(), file.readline()

        def is_undone(offset: int) -> bool:
            start, line = line_from(offset)
            try:
                return not line.endswith(b"\n") or json.loads(line)["step"] > step
            except json.JSONDecodeError as error:
                raise UserError(f"{path}: the line at byte {start} is damaged.\nDelete that line.") from error

        cut, line = line_from(bisect.bisect_left(range(path.stat().st_size), True, key=is_undone))
        if line.endswith(b"\n"):
            rest.parent.mkdir(parents=True, exist_ok=True)
            with rest.open("wb") as undone:
                undone.write(line)
                undone.writelines(later for later in file if later.endswith(b"\n"))
        file.truncate(cut)
    sync(path)


def read_lines(path: Path, is_wanted: Callable[[str], bool] = bool) -> Iterator[dict[str, Any]]:
    """The rows of a JSON Lines file, if it exists, less a last line that was cut off. Only wanted lines are parsed."""
    if not path.exists():
        return
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        for number, line in enumerate(file, 1):
            if not line.endswith("\n"):
                return
            try:
                if is_wanted(line):
                    yield json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"{path}, line {number} is damaged.\nDelete that line.") from error
