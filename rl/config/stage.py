"""The keys that every stage has. Each method extends them with its own."""

from typing import Self

from pydantic import PrivateAttr, model_validator

from rl.config.section import BadKey, PluginName, Section
from rl.core.plugins import Plugin


class GateConfig(Section):
    env: str | None = None
    min_score: float | None = None
    min_gain: float | None = None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.min_score is None and self.min_gain is None:
            raise BadKey("min_score", "a gate needs this, or min_gain. Add one.")
        return self


class StageConfig(Section):
    """A method's options, as a pydantic model. A key that is no field is refused, with the nearest name."""

    use: PluginName
    gate: GateConfig | None = None
    _folder: str = PrivateAttr(".")

    @property
    def plugin(self) -> Plugin:
        return Plugin("method", self.use, folder=self._folder)
