"""The recipe's keys for restarts and guards. docs/faults.md describes them."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from rl.config.section import Section

_OFF = BeforeValidator(lambda value: "off" if value is False else value)  # As YAML reads the word.
Response = Annotated[Literal["act", "warn", "off"], _OFF]


class SupervisionConfig(Section):
    """When the driver restarts an actor, and when it gives up. See docs/faults.md."""

    stuck_s: Annotated[float, Field(ge=1)] = 300.0
    """An actor that does not respond for this long is restarted, as is an engine that spends this long on one step. A
    learner rank at work has `learner.timeout_s` instead.
    """
    max_restarts: NonNegativeInt = 5
    """The most restarts of one actor within ten new steps, or within ten minutes for an engine that serves users."""


class GuardConfig(Section):
    """Checks on the health of training. Each can `act` on what it finds, or only `warn`. See docs/faults.md."""

    non_finite: Literal["act", "warn"] = "act"
    """A gradient with NaN or infinity is always discarded. With `act`, five such steps in a row end the run."""
    spike: Response = "act"
    """Watches for a spike in the gradient norm or the loss. `act` rolls back to a checkpoint."""
    spike_factor: Annotated[float, Field(gt=1)] = 10.0
    """A value is a spike if it is more than this many times the largest of the last 55."""
    collapse: Response = "act"
    """Watches for a collapse of the reward or the entropy. `act` rolls back to a checkpoint."""
    max_rollbacks: NonNegativeInt = 3
    """One more rollback than this ends the run. The count starts again with the command."""
    weights: Response = "act"
    """Compares each engine's log-probabilities on a probe with the learner's. `act` reloads an engine that differs."""
    weights_every: PositiveInt = 20
    """Steps between those probes."""
    weights_tolerance: PositiveFloat | None = None
    """A fixed tolerance for the probe. By default it is calibrated."""
    device: Response = "off"
    """Compares the learner's ranks on one forward pass, to find a faulty device. `act` restarts the learner."""
    device_every: PositiveInt = 20
    """Steps between those comparisons."""
    monitors: Annotated[Literal["warn", "off"], _OFF] = "warn"
    """Watches for signs of reward hacking, runaway length and identical replies."""
