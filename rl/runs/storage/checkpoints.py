"""Checkpoints: whole or absent, checksummed, and pruned only once the next one is safe."""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import xxhash

from rl.core.disk import sync, write_atomically
from rl.core.errors import RunError, UserError
from rl.runs.storage.files import by_step, remove_folder, replace_folder, to_json

FORMAT = 2
MANIFEST = "manifest.json"
STATE = "state.json.gz"
PARTIAL = ".partial"


@dataclass(frozen=True)
class Checkpoint:
    """One step's folder: the learner's tensors, and the state of the source of batches."""

    path: Path
    step: int

    @property
    def learner(self) -> Path | str:
        """Where the ranks write and read, which is a URL for a run in a bucket."""
        return self.path / "learner"

    def damage(self) -> str | None:
        try:
            manifest = json.loads(self._read(MANIFEST))
            if manifest["format"] > FORMAT:
                raise UserError(f"{self.path} was written by a newer Inflight.\nUpgrade to resume it.")
            return self._compare(manifest)
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (ValueError, KeyError, TypeError):
            return "its manifest cannot be read"

    def state(self) -> dict[str, Any]:
        return json.loads(gzip.decompress(self._read(STATE)))

    def manifest(self, sizes: dict[str, int]) -> bytes:
        """Of the files with these sizes. Each rank reports the checksums of its own, so no tensor is read again."""
        reports = [json.loads(self._read(name)) for name in sizes if fnmatchcase(name, "learner/rank-*.json")]
        if reports and len(reports) != reports[0]["ranks"]:
            raise RunError(f"Only {len(reports)} of {reports[0]['ranks']} ranks' files reached {self.learner}.")
        sums = {}
        for report in reports:
            for name, written in report["files"].items():
                if sizes.get(f"learner/{name}") != written["bytes"]:
                    raise RunError(f"{name} did not reach {self.learner} whole.")
                sums[f"learner/{name}"] = written["checksum"]
        sums |= {name: self._checksum(name) for name in sizes if name not in sums}
        return json.dumps({"format": FORMAT, "files": sums, "bytes": sizes}, indent=1, sort_keys=True).encode()

    def _compare(self, manifest: dict[str, Any]) -> str | None:
        wrong = (name for name, checksum in manifest["files"].items() if self._checksum(name) != checksum)
        return next((f"{name} fails its checksum" for name in wrong), None)

    def _read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def _checksum(self, name: str) -> str:
        digest = xxhash.xxh3_128()
        with (self.path / name).open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
        return digest.hexdigest()


class Checkpoints:
    """A folder of checkpoints."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._address: Path | str = folder

    def all(self) -> list[Checkpoint]:
        """Newest first."""
        return [Checkpoint(path, step) for step, path in sorted(by_step(self._folder).items(), reverse=True)]

    def whole(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self.all() if not checkpoint.damage()]

    def begin(self, step: int) -> Checkpoint:
        """An empty checkpoint for the learner to fill. Nothing reads it before `commit`."""
        partial = Checkpoint(self._folder / PARTIAL, step)
        remove_folder(partial.path)
        (partial.path / "learner").mkdir(parents=True)
        return partial

    def commit(self, partial: Checkpoint, state: dict[str, Any], keep: int | None = None) -> None:
        self._store(partial, gzip.compress(to_json(state).encode(), 1))
        for old in self.all()[keep:] if keep else ():
            self.remove(old)

    def _store(self, partial: Checkpoint, state: bytes) -> None:
        write_atomically(partial.path / STATE, state)
        files = sorted(path for path in partial.path.rglob("*") if path.is_file())
        for path in (*files, partial.path / "learner"):
            sync(path)
        sizes = {str(path.relative_to(partial.path)): path.stat().st_size for path in files}
        write_atomically(partial.path / MANIFEST, partial.manifest(sizes))
        sync(partial.path)
        replace_folder(partial.path, self._folder / f"step-{partial.step:06d}")

    def _set_aside(self, path: Path, target: Path) -> None:
        replace_folder(path, target)

    def remove(self, checkpoint: Checkpoint) -> None:
        self.remove_partial()
        remove_folder(checkpoint.path.rename(self._folder / PARTIAL))

    def remove_partial(self) -> None:
        remove_folder(self._folder / PARTIAL)

    def latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are set aside, with a warning."""
        damaged: dict[Path, str] = {}
        for checkpoint in self.all():
            if fault := checkpoint.damage():
                damaged[checkpoint.path] = fault
                continue
            for path, why in damaged.items():
                warn(f"The checkpoint {path.name} is damaged: {why}. Falling back to {checkpoint.path.name}.")
                self._set_aside(path, path.with_name(f"damaged-{path.name}"))
            return checkpoint
        if damaged:
            faults = "; ".join(f"{path.name}: {why}" for path, why in damaged.items())
            raise UserError(
                f"Every checkpoint in {self._address} is damaged ({faults}).\n"
                "Restore one from a copy, or delete that folder to train again from the first step."
            )
        return None
