"""Choosing among a run's evaluated steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rl.runs.analysis.statistics import Difference, largest_difference, margin, paired, weighted

_Z = 1.96


@dataclass
class Candidate:
    """An evaluated step."""

    step: int
    rows: dict[str, dict[str, Any]]
    """Its lines of evals.jsonl, by environment."""
    tasks: dict[str, dict[str, float]]
    """Each task's score, by environment, where episodes were played."""
    is_kept: bool = True

    def versus(self, other: "Candidate", env: str) -> Difference:
        if found := paired(self.tasks.get(env, {}), other.tasks.get(env, {})):
            return found
        ours, theirs = self.rows[env], other.rows[env]
        error = math.hypot(margin(ours), margin(theirs)) / _Z
        figures = [row[key] for row in (ours, theirs) for key in ("score", "ci_low", "ci_high")]
        limit = largest_difference(figure for figure in figures if figure is not None)
        return Difference(ours["score"] - theirs["score"], error, min(ours["n"], theirs["n"]), limit)

    @property
    def overall(self) -> float:
        return fmean(row["score"] for row in self.rows.values())

    @property
    def tokens(self) -> float:
        return fmean([row["mean_tokens"] for row in self.rows.values() if "mean_tokens" in row] or [0])


@dataclass(frozen=True)
class Goal:
    """What a selection maximises, and the limits that a step must keep to."""

    weights: Mapping[str, float]
    """Each environment's share of the objective."""
    max_regression: Mapping[str, float] = field(default_factory=dict)
    max_tokens: float | None = None

    def value(self, candidate: Candidate) -> float:
        return sum(weight * candidate.rows[env]["score"] for env, weight in self.weights.items())

    def lead(self, candidate: Candidate, other: Candidate) -> Difference:
        return weighted((weight, candidate.versus(other, env)) for env, weight in self.weights.items())

    def obstacle(self, candidate: Candidate, start: Candidate | None) -> str | None:
        for env, limit in self.max_regression.items() if start else ():
            assert start
            if (fall := start.rows[env]["score"] - candidate.rows[env]["score"]) > limit + 1e-9:
                return f"{env} fell by {fall:.3f}"
        if self.max_tokens is not None and candidate.tokens > self.max_tokens:
            return f"takes {candidate.tokens:.1f} tokens"
        return None if candidate.is_kept else "its weights were not kept"


@dataclass
class Choice:
    """The best step, and how each of the others compares with it."""

    leader: Candidate | None
    excluded: dict[int, str]
    leads: dict[int, Difference]
    """The leader's, over each other step within the limits, and over the start."""

    @property
    def comparisons(self) -> int:
        """Every pair counts, because the same scores picked the leader."""
        return math.comb(len(self.leads) + 1, 2)

    @property
    def level_with(self) -> list[int]:
        """The steps that the leader does not clearly beat."""
        return [step for step, lead in self.leads.items() if not (lead.mean > 0 and lead.is_clear(self.comparisons))]


def choose(candidates: Sequence[Candidate], goal: Goal) -> Choice:
    """Step 0 is what regressions are measured from. It is a rival, but is never chosen."""
    start = next((candidate for candidate in candidates if candidate.step == 0), None)
    excluded = {c.step: why for c in candidates if c is not start and (why := goal.obstacle(c, start))}
    rivals = [candidate for candidate in candidates if candidate.step not in excluded]
    leader = max(
        (c for c in rivals if c is not start), key=lambda c: (goal.value(c), c.overall, -c.tokens), default=None
    )
    leads = {rival.step: goal.lead(leader, rival) for rival in rivals if leader and rival is not leader}
    return Choice(leader, excluded, leads)
