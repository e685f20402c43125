"""Telling a change in a noisy series from its noise."""

import itertools
import math
from array import array
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rl.config.env import EnvConfig


def noise(values: Sequence[float]) -> float:
    """The standard deviation about a trend, from the differences between neighbours."""
    return math.sqrt(fmean((a - b) ** 2 for a, b in itertools.pairwise(values)) / 2) if len(values) > 1 else 0.0


def rise(before: Sequence[float], after: Sequence[float]) -> float:
    """How far the mean rose, in standard errors."""
    error = max(noise(before), noise(after), 1e-6) * math.sqrt(1 / len(before) + 1 / len(after))
    return (fmean(after) - fmean(before)) / error


class History:
    """A whole run's values, as running sums, so that any stretch is summed up at once."""

    def __init__(self) -> None:
        self._sums, self._steps = array("d", [0]), array("d", [0])
        self._last = 0.0

    def __len__(self) -> int:
        return len(self._sums) - 1

    def append(self, value: float) -> None:
        self._steps.append(self._steps[-1] + (value - self._last) ** 2 / 2 * bool(len(self)))
        self._sums.append(self._sums[-1] + value)
        self._last = value

    def mean(self, stretch: range) -> float:
        return (self._sums[stretch.stop] - self._sums[stretch.start]) / len(stretch)

    def rise(self, before: range, after: range) -> float:
        """As the function, with the noise of everything from one stretch to the other."""
        variance = (self._steps[after.stop] - self._steps[before.start + 1]) / (after.stop - before.start - 1)
        error = max(math.sqrt(max(0.0, variance)), 1e-6) * math.sqrt(1 / len(before) + 1 / len(after))
        return (self.mean(after) - self.mean(before)) / error


def steady_rewards(envs: dict[str, EnvConfig], steps: int, row: dict[str, Any]) -> dict[str, float]:
    """Each environment's reward in a line of metrics, with scheduled weights held at their final values."""
    rewards = {}
    for env, means in row.get("envs", {}).items():
        weights = {name: g.weight for name, g in envs[env].graders.items()} if env in envs else {}
        rewards[env] = means["reward"]
        if any(weight.schedule != "constant" or weight.warmup for weight in weights.values()):
            final = {name: weight.at(steps, steps) for name, weight in weights.items()}
            rewards[env] = sum(final.get(name, 0) * score for name, score in means["graders"].items())
    return rewards
