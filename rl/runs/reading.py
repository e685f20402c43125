"""A run's folder, as a script or a notebook reads it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rl.core.errors import UserError
from rl.runs.folder import SPLITS, RunFolder
from rl.runs.storage.episodes import read_episodes
from rl.runs.storage.opening import open_run


@dataclass(frozen=True)
class Run:
    """A run, finished or not. Each attribute is read from its folder when it is used, so it follows a live run."""

    path: Path
    url: str | None = None
    """For a run in a bucket. `path` then holds what has been fetched."""

    @classmethod
    def of(cls, folder: RunFolder) -> "Run":
        address = folder.address()
        return cls(folder.path, address if isinstance(address, str) else None)

    def _folder(self) -> RunFolder:
        return open_run(self.url) if self.url else RunFolder(self.path)

    @property
    def model(self) -> Path:
        """The trained model's folder, which exists once the run has finished."""
        folder = self._folder()
        return folder.fetch(folder.model)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step, ready for `pandas.DataFrame`."""
        return self._folder().rows("metrics")

    @property
    def evals(self) -> list[dict[str, Any]]:
        """A dict for each evaluated step and environment."""
        return self._folder().rows("evals")

    @property
    def events(self) -> list[dict[str, Any]]:
        """Restarts, rollbacks, alarms, and the first failure of each kind with its traceback."""
        return self._folder().rows("events")

    @property
    def recipe(self) -> dict[str, Any]:
        """With every default filled in, and without secrets."""
        return self._folder().recipe()

    @property
    def status(self) -> str:
        """`running`, `stopped`, `failed` or `finished`. A run that was killed still says `running`."""
        return self._folder().info().get("status", "running")

    @property
    def stages(self) -> dict[str, "Run"]:
        """Of a pipeline, the run of each stage that has begun."""
        stages = self._folder().stages()
        return {name: Run.of(stage) for name, stage in stages.items() if stage.info()}

    def episodes(self, step: int | None = None, split: Literal["train", "eval"] = "train") -> Iterator[dict[str, Any]]:
        """Each stored episode with its `step`, one at a time. Of a pipeline, each also has its `stage`."""
        if split not in SPLITS:
            raise UserError(f'split is {split!r}.\nUse "train" or "eval".')
        for name, stage in self.stages.items():
            yield from ({"stage": name, **episode} for episode in stage.episodes(step, split))
        folder, kind = self._folder(), SPLITS[split]
        paths = folder.episode_steps(kind) if step is None else {step: folder.episodes_path(step, kind)}
        for number, path in sorted(paths.items()):
            yield from ({"step": number, **episode} for episode in read_episodes(path))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens the folder of a run, also while that is still going on. It loads no model."""
    return Run.of(open_run(path))
