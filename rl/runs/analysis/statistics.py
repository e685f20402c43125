"""Summaries of evaluation scores. The task is the unit, since samples of one task are not independent."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from scipy.special import ndtri, stdtr, stdtrit

LEVEL = 0.95


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """A confidence interval for the mean of per-task rewards. Student's falls short where one outcome is rare."""
    n, mean, low, high = len(scores), statistics.fmean(scores), min(scores), max(scores)
    tosses = float(ndtri((1 + LEVEL) / 2)) ** 2 / n
    if set(scores) <= {0.0, 1.0}:
        return _wilson(mean, tosses)
    if high - low < 1e-9:  # The outcome that was not seen is taken to be one point away.
        half = _wilson(0, tosses)[1]
        return (max(0.0, mean - half), min(1.0, mean + half)) if 0 <= mean <= 1 else (mean - half, mean + half)
    if len(set(scores)) == 2:
        ends = _wilson((mean - low) / (high - low), tosses)
        return low + ends[0] * (high - low), low + ends[1] * (high - low)
    ends = student_interval(scores)
    if low >= 0 and high <= 1:
        return _wilson(mean, (ends[1] - mean) ** 2 / (mean * (1 - mean)))
    return within_range(*ends, scores)


def student_interval(
    values: Sequence[float], lowest: float = -math.inf, highest: float = math.inf
) -> tuple[float, float]:
    """For the mean of a quantity that is known to lie from `lowest` to `highest`. Cutting there costs no coverage."""
    if (n := len(values)) < 2:
        return math.nan, math.nan
    mean, error = statistics.fmean(values), statistics.stdev(values) / math.sqrt(n)
    # An estimate can lie beyond the range, as one of a KL does, and its interval must still hold it.
    return _clip(Difference(mean, error, n).interval(), min(lowest, mean), max(highest, mean))


def within_range(low: float, high: float, values: Iterable[float]) -> tuple[float, float]:
    """An interval for a mean, cut to the range that the averaged `values` suggest, where nothing else tells it.

    That is 0 to 1 if they all lie there. Otherwise, if they all have one sign, so has the interval. The guess is wrong
    only for a true mean outside a range that no value left, so pass the tasks' own scores rather than their means.
    """
    return _clip((low, high), *_natural_range(values))


def _natural_range(values: Iterable[float]) -> tuple[float, float]:
    known = [value for value in values if not math.isnan(value)]
    if known and min(known) >= 0:
        return (0.0, 1.0) if max(known) <= 1 else (0.0, math.inf)
    return (-math.inf, 0.0) if known and max(known) <= 0 else (-math.inf, math.inf)


def _clip(ends: tuple[float, float], lowest: float, highest: float) -> tuple[float, float]:
    """An end that is not a number stays so."""
    low, high = (end if math.isnan(end) else min(max(end, lowest), highest) for end in ends)
    return low, high


def margin(row: Mapping[str, Any]) -> float:
    """Half the width of the interval in a line of `evals.jsonl`. One that was cut at 0 is no more certain for that."""
    low, high = row["ci_low"], row["ci_high"]
    if low is None or not math.isfinite(low):
        return math.inf
    if high == 0:
        return row["score"] - low
    return high - row["score"] if low == 0 < row["score"] else (high - low) / 2


def largest_difference(scores: Iterable[float]) -> float:
    """How far apart two means of scores like these can be."""
    lowest, highest = _natural_range(scores)
    return highest - lowest


def _wilson(mean: float, spread: float) -> tuple[float, float]:
    """The values p for which (mean - p)² is at most `spread` times p (1 - p)."""
    centre = (mean + spread / 2) / (1 + spread)
    half = math.sqrt(spread * (mean * (1 - mean) + spread / 4)) / (1 + spread)
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that at least one of `k` samples passes, estimated without bias from `samples` of them."""
    k = min(k, samples)
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


class Difference(NamedTuple):
    """`comparisons` is how many are being made at once. Intervals and p-values then hold for all (Bonferroni)."""

    mean: float
    error: float
    tasks: int
    limit: float = math.inf
    """The largest difference that the scores allow, either way. It bounds the interval, and leaves p-values alone."""

    def interval(self, comparisons: int = 1) -> tuple[float, float]:
        half = float(stdtrit(max(1, self.tasks - 1), 1 - (1 - LEVEL) / 2 / comparisons)) * self.error
        return _clip((self.mean - half, self.mean + half), -self.limit, self.limit)

    def p(self, comparisons: int = 1) -> float:
        distance = abs(self.mean) / self.error if self.error else math.inf if self.mean else 0.0
        return min(1.0, 2 * comparisons * float(stdtr(max(1, self.tasks - 1), -distance)))

    def is_clear(self, comparisons: int = 1) -> bool:
        return self.p(comparisons) < 1 - LEVEL

    def to_json(self, comparisons: int = 1) -> dict[str, float]:
        low, high = self.interval(comparisons)
        return {"mean": self.mean, "ci_low": low, "ci_high": high, "p": self.p(comparisons), "n": self.tasks}


def paired(ours: Mapping[str, float], theirs: Mapping[str, float]) -> Difference | None:
    """Our mean score less theirs, on the tasks that both have.

    Two made-up tasks, one won by each side, count in the error. Otherwise a few tasks that happen to agree
    would give an interval of no width.
    """
    shared = ours.keys() & theirs.keys()
    if len(shared) < 2:
        return None
    differences = [ours[task] - theirs[task] for task in shared]
    scores = [side[task] for side in (ours, theirs) for task in shared]
    reach = max(map(abs, differences)) or max(scores) - min(scores) or 1.0
    error = statistics.stdev([*differences, reach, -reach]) / math.sqrt(len(shared))
    return Difference(statistics.fmean(differences), error, len(shared), largest_difference(scores))


def weighted(parts: Iterable[tuple[float, Difference]]) -> Difference:
    """The weighted sum of differences on separate tasks."""
    terms = list(parts)
    mean, error = sum(w * part.mean for w, part in terms), math.hypot(*(w * part.error for w, part in terms))
    limit = math.fsum(abs(w) * part.limit for w, part in terms if w)
    return Difference(mean, error, min(part.tasks for _, part in terms), limit)
