"""Evaluations whose true scores are known. Tasks differ in difficulty, which all models feel alike."""

import numpy as np

from rl.runs.analysis.choice import Candidate, Goal, choose
from rl.runs.analysis.statistics import interval, paired

# Tasks, samples of each, and the Beta distribution of a task's chance to be solved.
SETTINGS = [(30, 1, 1, 1), (200, 1, 1, 1), (120, 1, 0.3, 5), (30, 8, 0.5, 0.5), (200, 8, 2, 2), (100, 8, 0.3, 5)]


def evaluate(random, setting, gains):
    """Each model's task scores. One with a gain solves that share of what the others fail."""
    tasks, samples, a, b = setting
    chance = random.beta(a, b, tasks)
    return [dict(enumerate((random.binomial(samples, chance + g * (1 - chance)) / samples).tolist())) for g in gains]


def coverage(setting, trials):
    """How often the interval of a mean holds the truth; and how often those of three differences all do."""
    random, mean, gains = np.random.default_rng(0), setting[2] / sum(setting[2:]), (0, 0, 0.05, 0.2)
    means = differences = 0
    for _ in range(trials):
        first, *others = evaluate(random, setting, gains)
        low, high = interval(list(first.values()))
        means += low <= mean <= high
        ends = [paired(other, first).interval(len(others)) for other in others]
        differences += all(low <= g * (1 - mean) <= high for g, (low, high) in zip(gains[1:], ends, strict=True))
    return means / trials, differences / trials


def winners(setting, gains, trials):
    """The share of trials in which each step is declared the winner."""
    random, counts = np.random.default_rng(1), np.zeros(len(gains))
    for _ in range(trials):
        candidates = [
            Candidate(step, {"env": {"score": sum(scores.values()) / len(scores)}}, {"env": scores})
            for step, scores in enumerate(evaluate(random, setting, gains), 1)
        ]
        choice = choose(candidates, Goal({"env": 1.0}))
        counts[choice.leader.step - 1] += not choice.level_with
    return counts / trials
