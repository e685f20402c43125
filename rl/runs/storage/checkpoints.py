"""Checkpoints: whole or absent, checksummed, and pruned only once the next one is safe."""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from rl.core.disk import sync, write_atomically
from rl.core.errors import UserError
from rl.runs.storage.files import by_step, remove_folder, replace_folder, to_json

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    """One step's folder: the learner's tensors, and the state of the source of batches."""

    path: Path
    step: int

    @property
    def learner(self) -> Path:
        return self.path / "learner"

    def damage(self) -> str | None:
        return _damage(self.path)

    def state(self) -> dict[str, Any]:
        return json.loads(gzip.decompress((self.path / "state.json.gz").read_bytes()))


class Checkpoints:
    """A folder of checkpoints."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> list[Checkpoint]:
        """Newest first."""
        return [Checkpoint(path, step) for step, path in sorted(by_step(self._folder).items(), reverse=True)]

    def whole(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self.all() if not checkpoint.damage()]

    def begin(self, step: int) -> Checkpoint:
        """An empty checkpoint for the learner to fill. Nothing reads it before `commit`."""
        partial = Checkpoint(self._folder / ".partial", step)
        remove_folder(partial.path)
        partial.learner.mkdir(parents=True)
        return partial

    def commit(self, partial: Checkpoint, state: dict[str, Any], keep: int | None = None) -> None:
        write_atomically(partial.path / "state.json.gz", gzip.compress(to_json(state).encode(), 1))
        files = sorted(path for path in partial.path.rglob("*") if path.is_file())
        for path in (*files, partial.learner):
            sync(path)
        sums = {str(path.relative_to(partial.path)): _checksum(path) for path in files}
        write_atomically(partial.path / "manifest.json", json.dumps({"format": FORMAT, "files": sums}, indent=1))
        sync(partial.path)
        replace_folder(partial.path, self._folder / f"step-{partial.step:06d}")
        for old in self.all()[keep:] if keep else ():
            self.remove(old)

    def remove(self, checkpoint: Checkpoint) -> None:
        self.remove_partial()
        remove_folder(checkpoint.path.rename(self._folder / ".partial"))

    def remove_partial(self) -> None:
        remove_folder(self._folder / ".partial")

    def latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are set aside, with a warning."""
        damaged: dict[Path, str] = {}
        for checkpoint in self.all():
            if fault := checkpoint.damage():
                damaged[checkpoint.path] = fault
                continue
            for path, why in damaged.items():
                warn(f"The checkpoint {path.name} is damaged: {why}. Falling back to {checkpoint.path.name}.")
                replace_folder(path, path.with_name(f"damaged-{path.name}"))
            return checkpoint
        if damaged:
            faults = "; ".join(f"{path.name}: {why}" for path, why in damaged.items())
            raise UserError(
                f"Every checkpoint in {self._folder} is damaged ({faults}).\n"
                "Restore one from a copy, or delete that folder to train again from the first step."
            )
        return None


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def _damage(path: Path) -> str | None:
    try:
        manifest = json.loads((path / "manifest.json").read_text())
        if manifest["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer Inflight.\nUpgrade to resume it.")
        wrong = [name for name, checksum in manifest["files"].items() if _checksum(path / name) != checksum]
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError):
        return "its manifest cannot be read"
    return f"{wrong[0]} fails its checksum" if wrong else None
