"""TensorBoard and Weights & Biases, for those who ask for them."""

import importlib.util
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl.config.operations import MetricsConfig, WandbConfig
from rl.core.errors import UserError, describe
from rl.runs.monitoring.callback import Callback, Row, numbers

log = logging.getLogger(__name__)

_WANDB_TIMEOUT_S = 90


def require_installed(config: MetricsConfig) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and not importlib.util.find_spec(name):
            raise UserError(f"metrics.{name} needs the package {name}.\nRun: pip install {name}")


class _Sink(Callback):
    """A sink that fails is given up with a warning, since the run folder has everything."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._has_failed = warn, False

    def step(self, row: Row) -> None:
        self._try(self._write, row["step"], numbers(row, "train/"))

    def evaluation(self, row: Row) -> None:
        self._try(self._write, row["step"], numbers(row, f"eval/{row['env']}/"))

    def close(self) -> None:
        self._try(self._finish)

    def _try(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            if not self._has_failed:
                work(*arguments)
        except Exception as error:
            self._has_failed = True
            log.exception("A sink failed")
            self._warn(f"{type(self).__name__} gets no more figures: {describe(error)}")

    def _write(self, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        raise NotImplementedError


class TensorBoard(_Sink):
    """Writes each figure to an event file."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        super().__init__(warn)
        self._folder = folder
        self._writer: Any = None

    def restore(self, step: int, evaluations: list[Row]) -> None:
        self._try(self._open, step)

    def _open(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._finish()
        self._writer = SummaryWriter(str(self._folder), purge_step=step + bool(step), max_queue=1000, flush_secs=10)

    def _write(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def _finish(self) -> None:
        if self._writer:
            self._writer.close()


class WeightsAndBiases(_Sink):
    """Logs each figure to one W&B run, also across resumes."""

    def __init__(
        self, config: WandbConfig, folder: Path, identity: str, recipe: Row, warn: Callable[[str], None]
    ) -> None:
        super().__init__(warn)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = wandb.Settings(
            silent=True,
            console="off",
            x_disable_meta=True,  # It holds the command line, where a key may be.
            init_timeout=_WANDB_TIMEOUT_S,
            finish_timeout=_WANDB_TIMEOUT_S,
        )
        names: Row = {"project": config.project, "entity": config.entity, "name": folder.name, "id": identity}
        try:
            self._run = wandb.init(**names, dir=folder, config=recipe, resume="allow", settings=settings)
        except wandb.Error as error:
            raise UserError(
                f"metrics.wandb: {str(error).splitlines()[0]}\nSet WANDB_API_KEY, or WANDB_MODE=offline."
            ) from error
        self._run.define_metric("*", step_metric="step")  # Its own counter cannot go back after a rollback.

    def _write(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def _finish(self) -> None:
        self._run.finish()
