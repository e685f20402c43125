"""A harness's files."""

import stat
from collections.abc import Iterable
from pathlib import Path

import xxhash

MAX_BYTES, MAX_FILES = 8 << 20, 1000
_RESERVED = ("messages.json", ".env")  # The environment writes these beside them.

Source = dict[str, bytes]


class Unusable(Exception):
    """A proposer gave nothing that can be tried, for the reason in the message."""


def read_source(paths: Iterable[Path]) -> Source:
    """By their names in the sandbox. A link is refused, since it could lead to the answers."""
    found: Source = {}
    size = 0
    for top in paths:
        for path in (top, *(sorted(top.rglob("*")) if top.is_dir() and not top.is_symlink() else ())):
            name, status = path.relative_to(top.parent), path.lstat()
            if name.parts[0] in _RESERVED or not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
                raise Unusable(f"{name} is not a plain file, or has a name that the sandbox needs")
            if path.is_dir() or {"__pycache__", ".git"} & set(name.parts):
                continue
            if (size := size + status.st_size) > MAX_BYTES or len(found) == MAX_FILES:
                raise Unusable(f"a harness may have at most {MAX_FILES:,} files, and {MAX_BYTES >> 20} MiB")
            found[str(name)] = path.read_bytes()
    if not found:
        raise Unusable("it has no files")
    return found


def write_source(folder: Path, source: Source) -> None:
    for name, content in source.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def identity(source: Source) -> str:
    return xxhash.xxh3_64_hexdigest(repr(sorted(source.items())).encode(errors="backslashreplace"))
