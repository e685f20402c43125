"""The recipe's keys for jobs and monitoring. docs/cluster.md and docs/monitoring.md describe them."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from rl.config.section import BadKey, Section, Strings, Switch


class JobConfig(Section):
    """What `rl submit` sends to the cluster, besides the files that the recipe names. See docs/cluster.md."""

    pip: Strings = []
    """Packages, requirements files or wheels to install for the job."""
    files: Strings = []
    """Files and folders that plugins open by themselves."""
    secrets: Strings = []
    """The names of environment variables whose values every actor gets. They are kept out of logs."""

    @model_validator(mode="after")
    def _names_only(self) -> Self:
        if not all(re.fullmatch(r"[A-Za-z_]\w*", name) for name in self.secrets):
            raise BadKey("secrets", "this takes the names of variables, and not their values.\nSuch as: [HF_TOKEN]")
        return self


class WandbConfig(Section):
    """Logging to Weights & Biases, which needs the package wandb."""

    project: str = "inflight"
    """The project's name."""
    entity: str | None = None
    """The team or user. By default, wandb chooses."""


class MetricsConfig(Section):
    """Where metrics go, besides `metrics.jsonl`. See docs/monitoring.md."""

    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """The port of the Prometheus endpoint. 0 takes a free one."""
    targets: str | None = None
    """The folder in which the run announces that endpoint to Prometheus. By default, `.targets` beside
    the run folder.
    """
    tensorboard: bool = False
    """Writes TensorBoard's files to the run's `tensorboard/`. It needs the package tensorboard."""
    wandb: Annotated[WandbConfig | None, Switch] = None
    """Logs to Weights & Biases."""
