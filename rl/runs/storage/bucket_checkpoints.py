"""Checkpoints in a bucket. Ranks write their files in place, and the manifest is written last."""

import errno
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from rl.core.buckets import Url
from rl.core.errors import RunError
from rl.core.transfers import for_each, list_files, read_object, upload, write_object
from rl.runs.storage.bucket_copy import BucketCopy
from rl.runs.storage.bucket_mirror import Mirror
from rl.runs.storage.checkpoints import MANIFEST, PARTIAL, STATE, Checkpoint, Checkpoints

_COMMITTED = re.compile(rf"step-(\d+)/{MANIFEST}")


@dataclass(frozen=True)
class BucketCheckpoint(Checkpoint):
    """The learner's files are never on the driver's disk. `path` holds only the driver's own."""

    url: Url
    copy: BucketCopy

    @property
    def learner(self) -> str:
        return str(self.url / "learner")

    def state(self) -> dict[str, Any]:
        """Also fetches and checks the files beside it, to which it may refer."""
        self.copy.fetch([name for name in self.copy.names_under(self.path) if Path(name).parent.name != "learner"])
        for name, checksum in json.loads(self._read(MANIFEST))["files"].items():
            if not name.startswith("learner/") and super()._checksum(name) != checksum:
                raise RunError(
                    f"{self.url / name} fails its checksum.\n"
                    f"Delete {self.url / MANIFEST} to resume from the checkpoint before."
                )
        return super().state()

    def sizes(self) -> dict[str, int]:
        files = self.copy.call(lambda: list_files(self.url))
        return {name: stamp.size for name, stamp in files.items()}

    def _compare(self, manifest: dict[str, Any]) -> str | None:
        """Only small files are downloaded for this. Each rank checks the tensors that it loads."""
        sizes = self.sizes()
        for name, checksum in manifest["files"].items():
            if name not in sizes:
                return f"{Path(name).name} is missing"
            if sizes[name] != manifest.get("bytes", sizes)[name]:
                return f"{name} has the wrong size"
            if name.endswith((".json", STATE)) and self._checksum(name) != checksum:
                return f"{name} fails its checksum"
        return None

    def _read(self, name: str) -> bytes:
        try:
            return self.copy.call(lambda: read_object(self.url / name))
        except FileNotFoundError as error:  # pyarrow's has no file name.
            raise FileNotFoundError(errno.ENOENT, "No such object", name) from error

    def _checksum(self, name: str) -> str:
        if self.path.name == PARTIAL and (self.path / name).exists():
            return super()._checksum(name)
        return xxhash.xxh3_128_hexdigest(self._read(name))


class BucketCheckpoints(Checkpoints):
    """A run's checkpoints, as of the copy's listing. Only a `Mirror` can change them."""

    def __init__(self, folder: Path, copy: BucketCopy) -> None:
        super().__init__(folder)
        self._copy, self._address = copy, str(copy.url_of(folder))

    @property
    def _mirror(self) -> Mirror:
        assert isinstance(self._copy, Mirror)
        return self._copy

    def all(self) -> list[Checkpoint]:
        prefix = f"{self._copy.name_of(self._folder)}/"
        matches = (_COMMITTED.fullmatch(name.removeprefix(prefix)) for name in self._copy.names_under(self._folder))
        return [self._of(step) for step in sorted((int(found[1]) for found in matches if found), reverse=True)]

    def begin(self, step: int) -> Checkpoint:
        """Its place in the bucket is empty, since every start and every rewind removes what a cut upload left."""
        self.remove_partial()
        (self._folder / PARTIAL).mkdir(parents=True)
        return replace(self._of(step), path=self._folder / PARTIAL)

    def remove(self, checkpoint: Checkpoint) -> None:
        self._mirror.remove(checkpoint.path)

    def _of(self, step: int) -> BucketCheckpoint:
        path = self._folder / f"step-{step:06d}"
        return BucketCheckpoint(path, step, self._copy.url_of(path), self._copy)

    def _store(self, partial: Checkpoint, state: bytes) -> None:
        mirror, checkpoint = self._mirror, self._of(partial.step)
        (partial.path / STATE).write_bytes(state)
        own_files = os.listdir(partial.path)
        mirror.flush()  # So that no checkpoint in the bucket is ahead of the logs there.
        mirror.change(lambda: for_each(lambda name: upload(partial.path / name, checkpoint.url / name), own_files))
        manifest = partial.manifest(checkpoint.sizes())
        mirror.change(lambda: write_object(checkpoint.url / MANIFEST, manifest))
        mirror.change(lambda: mirror.relist(checkpoint.path))
        self.remove_partial()

    def _set_aside(self, path: Path, target: Path) -> None:
        self._mirror.move(path, target)
