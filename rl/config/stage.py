"""The keys that every stage has. Each method extends them with its own."""

from typing import Self

from pydantic import PrivateAttr, model_validator

from rl.config.section import BadKey, PluginName, Section
from rl.core.plugins import Plugin


class GateConfig(Section):
    """A held-out score that a stage must reach, or else the command stops with status 1."""

    env: str | None = None
    """The environment whose score counts. By default every environment, or if there is none, the stage's
    held-out rows.
    """
    min_score: float | None = None
    """The least that the stage's last held-out score may be."""
    min_gain: float | None = None
    """The least by which the stage's last held-out score must exceed its first."""

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.min_score is None and self.min_gain is None:
            raise BadKey("min_score", "a gate needs this, or min_gain. Add one.")
        return self


class StageConfig(Section):
    """A method's options, as a pydantic model. A key that is no field is refused, with the nearest name."""

    use: PluginName
    """The training method: a registered name, `package.module:name` or `file.py:name`. Its options go
    beside this key.
    """
    gate: GateConfig | None = None
    """A held-out score that the stage must reach."""
    _folder: str = PrivateAttr(".")

    @property
    def plugin(self) -> Plugin:
        return Plugin("method", self.use, folder=self._folder)
