"""The recipe's keys for restarts and guards. docs/faults.md describes them."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from rl.config.section import Section

_OFF = BeforeValidator(lambda value: "off" if value is False else value)  # As YAML reads the word.
Response = Annotated[Literal["act", "warn", "off"], _OFF]


class SupervisionConfig(Section):
    stuck_s: Annotated[float, Field(ge=1)] = 300.0
    max_restarts: NonNegativeInt = 5


class GuardConfig(Section):
    non_finite: Literal["act", "warn"] = "act"
    spike: Response = "act"
    spike_factor: Annotated[float, Field(gt=1)] = 10.0
    collapse: Response = "act"
    max_rollbacks: NonNegativeInt = 3
    weights: Response = "act"
    weights_every: PositiveInt = 20
    weights_tolerance: PositiveFloat | None = None
    device: Response = "off"
    device_every: PositiveInt = 20
    monitors: Annotated[Literal["warn", "off"], _OFF] = "warn"
