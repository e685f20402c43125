"""Telling Prometheus where a run is, through a file of its `file_sd` format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from rl.core.disk import write_atomically
from rl.core.errors import UserError


@contextmanager
def announced(
    run: Path, folder: Path | None, address: str, ends_well: tuple[type[BaseException], ...]
) -> Iterator[str]:
    """Gives the run's label. After a failure the file stays, so that Prometheus sees a target that is down."""
    folder = folder or run.parent / ".targets"
    # Only runs that lie side by side are sure to differ in name.
    name = run.name if folder.parent == run.parent else f"{run.name}-{xxhash.xxh32_hexdigest(bytes(run))[:6]}"
    path = folder / f"{name}.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for other in folder.glob("*.json"):  # A run that failed on this port would be given this one's figures.
            with suppress(FileNotFoundError):
                if f'"{address}"' in other.read_text():
                    other.unlink()
        # With the name as `instance` too, a series goes on when a resumed run has another port.
        write_atomically(path, json.dumps([{"targets": [address], "labels": {"run": name, "instance": name}}]))
    except OSError as error:
        raise UserError(
            f"metrics.targets: {folder} cannot be written: {error.strerror}.\nName another folder."
        ) from error
    try:
        yield name
    except ends_well:
        path.unlink(missing_ok=True)
        raise
    path.unlink(missing_ok=True)
