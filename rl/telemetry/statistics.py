"""Summaries of evaluation scores. The task is the unit, since samples of one task are not independent."""

import math
import statistics
from collections.abc import Sequence

from scipy.special import ndtri, stdtrit


def interval(scores: Sequence[float], level: float = 0.95) -> tuple[float, float]:
    """A confidence interval for the mean of per-task scores.

    Wilson's for scores of 0 and 1, where Student's would collapse near either end; otherwise Student's.
    """
    n, mean, tail = len(scores), statistics.fmean(scores), (1 + level) / 2
    if set(scores) <= {0.0, 1.0}:
        z2 = float(ndtri(tail)) ** 2
        centre = (mean + z2 / (2 * n)) / (1 + z2 / n)
        half = math.sqrt(z2 * (mean * (1 - mean) / n + z2 / (4 * n * n))) / (1 + z2 / n)
        return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))
    if n < 2:
        return math.nan, math.nan
    half = float(stdtrit(n - 1, tail)) * statistics.stdev(scores) / math.sqrt(n)
    if min(scores) >= 0 and max(scores) <= 1:
        return max(0.0, mean - half), min(1.0, mean + half)
    return mean - half, mean + half


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that at least one of `k` samples passes, estimated without bias from `samples` of them."""
    k = min(k, samples)
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
