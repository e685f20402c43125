"""A run's folder, as a script or a notebook reads it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rl.config.paths import output
from rl.core.errors import UserError
from rl.runs.folder import RunFolder
from rl.runs.storage.files import read_lines

_EPISODE_FOLDERS = {"train": "episodes", "eval": "eval_episodes"}


@dataclass(frozen=True)
class Run:
    """A run, finished or not. Each attribute is read from its folder when it is used, so it follows a live run."""

    path: Path

    @property
    def model(self) -> Path:
        """The trained model's folder, which exists once the run has finished."""
        return RunFolder(self.path).model

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step, ready for `pandas.DataFrame`."""
        return RunFolder(self.path).rows("metrics")

    @property
    def evals(self) -> list[dict[str, Any]]:
        """A dict for each evaluated step and environment."""
        return RunFolder(self.path).rows("evals")

    @property
    def events(self) -> list[dict[str, Any]]:
        """Restarts, rollbacks, alarms, and the first failure of each kind with its traceback."""
        return RunFolder(self.path).rows("events")

    @property
    def recipe(self) -> dict[str, Any]:
        """With every default filled in, and without secrets."""
        return RunFolder(self.path).recipe()

    @property
    def status(self) -> str:
        """`running`, `stopped`, `failed` or `finished`. A run that was killed still says `running`."""
        return RunFolder(self.path).info().get("status", "running")

    @property
    def stages(self) -> dict[str, "Run"]:
        """Of a pipeline, the run of each stage that has begun."""
        stages = RunFolder(self.path).stages()
        return {name: Run(stage.path) for name, stage in stages.items() if stage.info()}

    def episodes(self, step: int | None = None, split: Literal["train", "eval"] = "train") -> Iterator[dict[str, Any]]:
        """Each stored episode with its `step`, one at a time. Of a pipeline, each also has its `stage`."""
        if split not in _EPISODE_FOLDERS:
            raise UserError(f'split is {split!r}.\nUse "train" or "eval".')
        for name, stage in self.stages.items():
            yield from ({"stage": name, **episode} for episode in stage.episodes(step, split))
        for number, path in sorted(RunFolder(self.path).episode_steps(_EPISODE_FOLDERS[split]).items()):
            if step in (None, number):
                yield from ({"step": number, **episode} for episode in read_lines(path))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens the folder of a run, also while that is still going on. It loads no model."""
    return Run(RunFolder.open(output(Path(path).expanduser())).path)
