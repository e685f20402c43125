"""The keys of `rl serve` and `rl tune-harness`. docs/serving.md and docs/tuning.md describe them."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from rl.config.grader import GraderConfig
from rl.config.section import BadKey, Section
from rl.core.plugins import Command

LIVE = "live"
"""What stands for an environment's name, where replies come from traffic."""

ENDLESS = 10**9
"""The `steps` of a run that serves."""


class ServeConfig(Section):
    engines: PositiveInt = 1
    batch_size: Annotated[int, Field(ge=2, le=16384)] = 32
    max_staleness: PositiveInt | None = None
    graders: dict[str, GraderConfig] = {}
    feedback_wait_s: NonNegativeFloat = 300.0
    min_gain: NonNegativeFloat = 0.0
    max_regression: NonNegativeFloat = 0.05
    keep: Annotated[int, Field(ge=2)] = 3
    retention_days: PositiveFloat = 30.0
    max_replies: PositiveInt = 100_000
    max_request_bytes: PositiveInt = 1 << 20
    requests_per_minute: Annotated[float, Field(ge=1)] = 6000.0
    max_concurrent: PositiveInt = 256
    timeout_s: PositiveFloat = 300.0

    @model_validator(mode="after")
    def _holds_a_batch(self) -> Self:
        if self.max_replies < 2 * self.batch_size:
            raise BadKey("max_replies", f"no batch could ever wait in so few.\nUse {2 * self.batch_size} or more.")
        return self


class ProposerConfig(Section):
    command: Command | None = None
    model: str | None = None
    timeout_s: PositiveFloat = 1800.0
    max_turns: PositiveInt = 30

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if bool(self.command) == bool(self.model):
            raise BadKey("command", "a proposer is either this, or the `model` of an entry of `frozen`.\nGive one.")
        return self


class TuneConfig(Section):
    proposer: ProposerConfig | None = None
    env: str | None = None
    tasks: PositiveInt = 50
    candidates: PositiveInt = 10
    max_tokens: PositiveInt | None = None
    max_hours: PositiveFloat | None = None
    concurrency: PositiveInt = 16
    show_answers: bool = False
