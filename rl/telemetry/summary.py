"""Means of a set of episodes, for metrics and evaluations."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from rl.core.types import Attempt


def score_means(attempts: Iterable[Attempt]) -> dict[str, dict[str, float]]:
    """The mean of each grader's score, and of each named part as `grader/part`."""
    graders, parts = defaultdict(list), defaultdict(list)
    for attempt in attempts:
        for name, score in attempt.scores.items():
            if score.value is not None and score.applies:
                graders[name].append(score.value)
            for part, value in score.parts.items():
                parts[f"{name}/{part}"].append(value)
    return {
        "graders": {name: fmean(values) for name, values in graders.items()},
        "parts": {name: fmean(values) for name, values in parts.items()},
    }
