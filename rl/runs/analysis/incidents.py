"""Noticing a step that damaged the model."""

from collections import defaultdict, deque
from statistics import fmean
from typing import Any, Literal, NamedTuple

from rl.config.algorithm import AlgorithmConfig
from rl.config.env import EnvConfig
from rl.config.resilience import GuardConfig
from rl.runs.analysis.trends import noise, rise, steady_rewards

HISTORY = 55
_RECENT = 5
_FEWEST = 10  # Earlier steps that it takes to know what is usual.
_SURE = 5  # Standard errors.
_LEAST_LOSS = 1.0  # A policy's loss hovers about zero, where ratios mean nothing.
_LEAST_FALL = 0.1  # While nothing is solved, a small penalty is all of the reward.
_LEAST_ENTROPY = 0.2
_ENTROPY_LEFT = 0.1

Series = deque[tuple[int, float]]


class Incident(NamedTuple):
    """A spike or a collapse."""

    kind: Literal["spike", "collapse"]
    text: str
    since: int
    """The first step that is to blame."""
    is_trade: bool = False
    """Whether another environment gained meanwhile, so that going back would only repeat it."""


class IncidentDetector:
    """Compares each step's figures with those of the steps before."""

    def __init__(
        self,
        config: GuardConfig,
        envs: dict[str, EnvConfig],
        algorithm: AlgorithmConfig,
        max_staleness: int,
        steps: int,
    ) -> None:
        self._config, self._envs, self._algorithm = config, envs, algorithm
        self._max_staleness, self._steps = max_staleness, steps
        self._figures: dict[str, Series] = defaultdict(lambda: deque(maxlen=HISTORY))
        self._rewards: dict[str, Series] = defaultdict(lambda: deque(maxlen=HISTORY))

    def inspect(self, row: dict[str, Any]) -> Incident | None:
        """Takes each step's metrics in turn."""
        spike = self._spike(row) if self._config.spike != "off" else None
        self.recall(row)
        self._keep(row, "sampled_entropy")
        for env, reward in steady_rewards(self._envs, self._steps, row).items():
            self._rewards[env].append((row["step"], reward))
        if spike or self._config.collapse == "off":
            return spike
        if collapse := self._reward_collapse() or self._entropy_collapse():
            self._rewards.clear()  # If the run goes on, this is its new level.
            self._figures.pop("sampled_entropy", None)
        return collapse

    def recall(self, row: dict[str, Any]) -> None:
        """Keeps only what spikes are judged against."""
        # With every group tied, only a KL or entropy term has a gradient, and beside that any signal is a spike.
        if row.get("tied_groups") != self._algorithm.groups_per_step or self._algorithm.critic:
            self._keep(row, "grad_norm")
            self._keep(row, "loss")

    def _keep(self, row: dict[str, Any], key: str) -> None:
        if row.get(key) is not None:
            self._figures[key].append((row["step"], abs(row[key])))

    def _spike(self, row: dict[str, Any]) -> Incident | None:
        for key, name, least in (("grad_norm", "gradient's norm", 0), ("loss", "loss", _LEAST_LOSS)):
            earlier = [value for _, value in self._figures[key] if value]
            if row.get(key) is None or len(earlier) < _FEWEST:
                continue
            if abs(row[key]) > max(least, self._config.spike_factor * max(earlier)):
                text = f"The {name} was {row[key]:.3g} in step {row['step']}, after at most {max(earlier):.3g}"
                return Incident("spike", text, row["step"])
        return None

    def _reward_collapse(self) -> Incident | None:
        for env, series in self._rewards.items():
            before, now = _split(series)
            if len(before) < _FEWEST:
                continue
            usual = fmean(before)
            if rise(before, now) < -_SURE and fmean(now) < usual - max(abs(usual) / 2, _LEAST_FALL):
                text = f"The reward of {env} fell from {usual:.3g} to {fmean(now):.3g} by step {series[-1][0]}"
                gained = self._gaining(2)
                text += f", while that of {gained} rose" * bool(gained)
                return Incident("collapse", text, self._onset(series, usual - noise(before)), bool(gained))
        return None

    def _entropy_collapse(self) -> Incident | None:
        """Entropy also falls as a task is learned, so this counts only if no reward rose."""
        before, now = _split(series := self._figures["sampled_entropy"])
        if len(before) < _FEWEST or (usual := fmean(before[-_FEWEST:])) < _LEAST_ENTROPY:
            return None
        if fmean(now) > _ENTROPY_LEFT * usual or self._gaining(1):
            return None
        text = f"Entropy fell from {usual:.3g} to {fmean(now):.3g} by step {series[-1][0]}, with no gain in reward"
        return Incident("collapse", text, self._onset(series, usual / 2))

    def _gaining(self, errors: float) -> str | None:
        """An environment whose reward has lately risen by this many standard errors."""
        halves = {env: _split(series) for env, series in self._rewards.items()}
        return next((env for env, (before, now) in halves.items() if before and rise(before, now) > errors), None)

    def _onset(self, series: Series, level: float) -> int:
        """The step whose update sampled the first of the low figures at the series' end."""
        first = len(series) - 1
        while first > 0 and series[first - 1][1] < level:
            first -= 1
        return max(1, series[first][0] - 1 - self._max_staleness)


def _split(series: Series) -> tuple[list[float], list[float]]:
    values = [value for _, value in series]
    return values[:-_RECENT], values[-_RECENT:]
