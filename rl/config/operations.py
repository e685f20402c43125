"""The recipe's keys for jobs and monitoring. docs/cluster.md and docs/monitoring.md describe them."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from rl.config.section import BadKey, Section, Strings, Switch


class JobConfig(Section):
    pip: Strings = []
    files: Strings = []
    secrets: Strings = []

    @model_validator(mode="after")
    def _names_only(self) -> Self:
        if not all(re.fullmatch(r"[A-Za-z_]\w*", name) for name in self.secrets):
            raise BadKey("secrets", "this takes the names of variables, and not their values.\nSuch as: [HF_TOKEN]")
        return self


class WandbConfig(Section):
    project: str = "inflight"
    entity: str | None = None


class MetricsConfig(Section):
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    targets: str | None = None
    tensorboard: bool = False
    wandb: Annotated[WandbConfig | None, Switch] = None
