"""Turning whatever a grader returns or raises into scores."""

import logging
import math
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

from rl.core.errors import INFRASTRUCTURE, EngineLost, MissingColumn, Outage, UserError, describe
from rl.core.types import Score

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fault:
    """A call that gave no scores. A crash or a stall may be the reply's doing; the others cannot be."""

    kind: Literal["crash", "stall", "infrastructure", "outage", "input"]
    error: str

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        if isinstance(error, MissingColumn | UserError):
            return cls("input", describe(error))
        log.warning("A grader raised an error", exc_info=error)
        if isinstance(error, Outage):
            return cls("outage", str(error))
        return cls("infrastructure" if isinstance(error, (*INFRASTRUCTURE, EngineLost)) else "crash", describe(error))

    def unscored(self) -> Score:
        return {"outage": Unreachable, "input": Unsuitable}.get(self.kind, Score)(None, self.error)


class Unsuitable(Score):
    """No score, because the row or the grader's settings are wrong."""


class Unreachable(Score):
    """No score yet, because a service is down."""


Verdict = list[Score] | Fault


def read_scores(result: Any, count: int, group: bool) -> list[Score]:
    if not group:
        return [_read_score(result)]
    if not hasattr(result, "__len__") or len(result) != count:
        return [Score(None, f"a group grader must return {count} scores, one for each episode")] * count
    return [_read_score(item) for item in result]


def _read_score(result: Any) -> Score:
    score = result if isinstance(result, Score) else Score(result)
    value: Any = score.value
    if value is None:
        return Score(None, score.error or "it returned None", score.parts)
    if not isinstance(value, SupportsFloat):
        return Score(None, f"it returned {type(value).__name__}, not a number or an rl.Score")
    if not all(math.isfinite(number) for number in (value, *(span.value for span in score.spans))):
        return Score(None, f"it returned a score that is not finite ({value})")
    parts = {str(name): float(part) for name, part in score.parts.items() if math.isfinite(part)}
    return Score(float(value), score.error, parts, score.spans, score.applies)
