"""Writing one file, so that it is whole or absent."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: str | bytes, mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.touch(mode)
        partial.write_bytes(data.encode() if isinstance(data, str) else data)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
