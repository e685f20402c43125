"""A run in a bucket, behind the interface of a run folder."""

import re
from pathlib import Path
from typing import Any

from rl.core.errors import RunError, UserError
from rl.core.transfers import HELD_BACK, MODEL_MARKERS
from rl.runs.folder import RunFolder
from rl.runs.storage.bucket_checkpoints import BucketCheckpoints
from rl.runs.storage.bucket_copy import BucketCopy
from rl.runs.storage.bucket_mirror import UNSENT_VERSIONS, Mirror

_OF_A_STEP = re.compile(r"(episodes|eval_episodes|token_metrics|evaluated)/step-(\d+)[^/]*")


class BucketRunFolder(RunFolder):
    """For reading. `path` is a local copy, and each method first fetches what it reads."""

    def __init__(self, path: Path, copy: BucketCopy) -> None:
        super().__init__(path)
        self.checkpoints = BucketCheckpoints(path / "checkpoints", copy)
        self._copy = copy
        self._has_info = False

    def address(self, path: Path | None = None) -> str:
        return str(self._copy.url_of(path or self.path))

    def fetch(self, path: Path, weights: bool = True) -> Path:
        names = self._copy.names_under(path)
        self._copy.fetch([name for name in names if weights or not name.endswith(".safetensors")])
        return path

    def info(self) -> dict[str, Any]:
        name = self._copy.name_of(self.path / "run.json")
        if not self._has_info:
            self._copy.download_again(name)
            self._has_info = True
        try:
            return super().info()
        except UserError:  # A live run may have replaced it between the requests for its size and for its content.
            self._copy.download_again(name)
            return super().info()

    def recipe(self) -> dict[str, Any]:
        self.fetch(self.path / "config.yaml")
        return super().recipe()

    def rows(self, log: str) -> list[dict[str, Any]]:
        self.fetch(self.path / f"{log}.jsonl")
        return super().rows(log)

    def stages(self) -> dict[str, RunFolder]:
        return {name: type(self)(stage.path, self._copy) for name, stage in super().stages().items()}

    def episode_steps(self, kind: str) -> dict[int, Path]:
        self.fetch(self.path / kind)
        return super().episode_steps(kind)

    def episode_step_numbers(self, kind: str) -> list[int]:
        stored = {number for path, number in self._stored_steps().items() if path.parent.name == kind}
        return sorted(stored.union(super().episode_step_numbers(kind)))  # A working copy may have newer ones.

    def episodes_path(self, step: int, kind: str = "episodes") -> Path:
        path = super().episodes_path(step, kind)
        if (name := self._copy.name_of(path)) in self._copy.stored:
            self._copy.fetch([name])
        return path

    def _stored_steps(self) -> dict[Path, int]:
        """The episode files and evaluated models in the bucket, each with its step."""
        prefix = "" if self.path == self._copy.root else f"{self._copy.name_of(self.path)}/"
        names = (name.removeprefix(prefix) for name in self._copy.stored.copy() if name.startswith(prefix))
        return {self.path / found[0]: int(found[2]) for found in map(_OF_A_STEP.match, names) if found}


class MirroredRunFolder(BucketRunFolder):
    """For the run itself, which writes to the working copy as to any folder."""

    _copy: Mirror

    def __init__(self, path: Path, copy: Mirror) -> None:
        super().__init__(path, copy)
        # It changes too often to upload, and must outlast the working copy, which each start makes anew.
        stage = "" if path == copy.root else f"-{path.name}"
        self.journal = copy.root.with_name(f".{copy.root.name}{stage}.journal")

    def hurry(self) -> None:
        self._copy.hurry()

    def upload(self) -> None:
        if not self.info():  # Nothing is uploaded before there is a run.json.
            self.update_info(status="stopped")
        self._copy.flush()

    def update_info(self, **changes: Any) -> None:
        super().update_info(**changes | {"working_copy": str(self.path)})

    def append(self, log: str, rows: list[dict[str, Any]], durable: bool = False) -> None:
        super().append(log, rows, durable)
        if log in ("metrics", "versions"):  # The loop writes these at every step, and is ready for an error there.
            self._copy.raise_failure()
        if log == "versions":
            self._copy.count_version()
            if rows[0]["version"] == 0:  # `skip_unsent_versions` counts on from a row in the bucket.
                self._copy.flush()

    def skip_unsent_versions(self) -> None:
        """After a kill, passes over every number that may have been used without the bucket learning of it."""
        rows = self.mend("versions") if (self.path / "versions.jsonl").exists() else []
        if rows and self.info().get("status") != "finished":
            skipped = {"version": rows[-1]["version"] + UNSENT_VERSIONS, "step": rows[-1]["step"], "unused": True}
            super().append("versions", [skipped])

    def rewind(self, step: int) -> None:
        """Evaluated models are deleted instead of moved, since a bucket would have to copy them."""
        self._copy.remove_cut_uploads()
        # The new listing can show one whose manifest arrived although the request for that seemed to fail.
        for checkpoint in self.checkpoints.all():
            if checkpoint.step > step:
                self.checkpoints.remove(checkpoint)
        for path in [path for path, number in self._stored_steps().items() if number > step]:
            if path.parent.name == "evaluated":
                self._copy.remove(path)
            else:
                self.fetch(path)
        RunFolder(self.path).rewind(step)  # A plain folder's fetches no earlier episodes.
        self._copy.flush()
        for path in [path for path, number in self._stored_steps().items() if number > step]:
            self._copy.remove(path)

    def remove(self, folder: Path) -> None:
        self._copy.flush()  # The bucket must no longer say `finished`.
        self._copy.remove(folder)

    def move(self, folder: Path, target: Path) -> None:
        self._copy.move(folder, target)

    def begin_model(self, folder: Path) -> str:
        self.remove(folder)
        return self.address(folder)

    def commit_model(self, folder: Path) -> None:
        mirror, url = self._copy, self._copy.url_of(folder)

        def release_marker() -> None:
            mirror.relist(folder)
            for marker in MODEL_MARKERS:
                if mirror.names_under(folder / (marker + HELD_BACK)):
                    url.filesystem.move((url / (marker + HELD_BACK)).path, (url / marker).path)
            mirror.relist(folder)

        mirror.change(release_marker)
        if not mirror.is_whole(mirror.name_of(folder)):
            raise RunError(f"The model's configuration did not reach {url}.\nThe same command writes it again.")
        folder.mkdir(parents=True)
