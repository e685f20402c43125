"""A grader's entry in a recipe. docs/graders.md describes its keys."""

import functools
from typing import Annotated

from pydantic import BeforeValidator, PositiveFloat

from rl.config.section import Schedule, Use
from rl.core.api import GraderTraits, traits_of


class GraderConfig(Use):
    kind = "grader"
    weight: Schedule = Schedule(value=1)
    gate: Annotated[float | None, BeforeValidator(lambda value: None if value is False else value)] = None
    min_score: float | None = None
    timeout_s: PositiveFloat | None = None

    @functools.cached_property
    def traits(self) -> GraderTraits:
        """The grader's own, with the recipe's settings laid over them."""
        own = traits_of(self.plugin.load())
        minimum = own.minimum if self.min_score is None else self.min_score
        return GraderTraits(minimum, own.group, self.timeout_s or own.timeout_s)
