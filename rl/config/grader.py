"""A grader's entry in a recipe. docs/graders.md describes its keys."""

import functools
from typing import Annotated

from pydantic import BeforeValidator, PositiveFloat

from rl.config.section import Schedule, Use
from rl.core.api import GraderTraits, traits_of


class GraderConfig(Use):
    """A reward function. An episode's reward is the weighted sum of its graders' scores."""

    kind = "grader"
    weight: Schedule = Schedule(value=1)
    """The weight of its score in the reward."""
    gate: Annotated[float | None, BeforeValidator(lambda value: None if value is False else value)] = None
    """A score that it must reach, or else only negative terms count in the reward. `true` means 1. See
    docs/graders.md.
    """
    min_score: float | None = None
    """The score of a reply that makes the grader crash or time out. By default the grader's own, which is mostly 0. Set
    it where scores can be negative.
    """
    timeout_s: PositiveFloat | None = None
    """The timeout of one call, without time spent queueing. By default the grader's own, which is mostly 30."""

    @functools.cached_property
    def traits(self) -> GraderTraits:
        """The grader's own, with the recipe's settings laid over them."""
        own = traits_of(self.plugin.load())
        minimum = own.minimum if self.min_score is None else self.min_score
        return GraderTraits(minimum, own.group, self.timeout_s or own.timeout_s)
