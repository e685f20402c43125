"""Turning whatever a grader returns or raises into scores."""

import logging
import math
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

from rl.core.api import traits_of
from rl.core.errors import INFRASTRUCTURE, Crash, EngineLost, MissingColumn, Outage, UserError
from rl.core.secrets import scrub, scrub_data
from rl.core.types import Episode, Score

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fault:
    """A call that gave no scores. A crash or a stall may be the reply's doing; the others cannot be."""

    kind: Literal["crash", "stall", "infrastructure", "outage", "input"]
    error: str
    raised: Crash | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        crash = Crash.of(error)
        if isinstance(error, MissingColumn | UserError):
            return cls("input", crash.error, crash)
        log.warning("A grader raised an error", exc_info=error)
        if isinstance(error, Outage):
            return cls("outage", scrub(str(error)))
        is_infrastructure = isinstance(error, (*INFRASTRUCTURE, EngineLost))
        return cls("infrastructure" if is_infrastructure else "crash", crash.error, crash)

    @classmethod
    def stall(cls, timeout_s: float) -> "Fault":
        return cls("stall", f"it gave no score within its timeout_s of {timeout_s:g} s")

    @property
    def crash(self) -> Crash:
        return self.raised or Crash(self.error, self.kind)

    def unscored(self) -> Score:
        score_type = {"outage": Unreachable, "input": Unsuitable}.get(self.kind, Score)
        return score_type(None, self.error, crash=self.crash)


class Unsuitable(Score):
    """No score, because the row or the grader's settings are wrong."""


class Unreachable(Score):
    """No score yet, because a service is down."""


Verdict = list[Score] | Fault


def call_grader(grader: Any, episodes: list[Episode]) -> Verdict:
    """Runs a synchronous grader on this thread."""
    group = traits_of(grader).group
    try:
        if group:
            return read_scores(grader(episodes), len(episodes), group)
        return [read_scores(grader(episode), 1, group)[0] for episode in episodes]
    except (Exception, SystemExit) as error:  # A grader that runs a reply's code can meet SystemExit too.
        return Fault.of(error)


def read_scores(result: Any, count: int, group: bool) -> list[Score]:
    if not group:
        return [_read_score(result)]
    if not hasattr(result, "__len__") or len(result) != count:
        return [Score(None, f"a group grader must return {count} scores, one for each episode")] * count
    return [_read_score(item) for item in result]


def _read_score(result: Any) -> Score:
    score = result if isinstance(result, Score) else Score(result)
    value: Any = score.value
    error = score.error and scrub(str(score.error))
    parts = {scrub_data(str(name)): float(part) for name, part in score.parts.items() if math.isfinite(part)}
    if value is None:
        return Score(None, error or "it returned None", parts)
    if not isinstance(value, SupportsFloat):
        return Score(None, f"it returned {type(value).__name__}, not a number or an rl.Score")
    if not all(math.isfinite(number) for number in (value, *(span.value for span in score.spans))):
        return Score(None, f"it returned a score that is not finite ({value})")
    return Score(float(value), error, parts, score.spans, score.applies)
