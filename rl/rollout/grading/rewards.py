"""Combining an episode's scores into its reward, and noticing when too many have none."""

from collections import Counter, deque
from collections.abc import Iterable

from rl.config.grader import GraderConfig
from rl.core.errors import RunError
from rl.core.types import Outcome


def passes_gates(rollout: Outcome, graders: dict[str, GraderConfig]) -> bool:
    gated = ((graders[name].gate, score) for name, score in rollout.scores.items() if score.applies)
    return all(gate is None or (score.value or 0.0) >= gate for gate, score in gated)


def reward_of(rollout: Outcome, graders: dict[str, GraderConfig], step: int = 0, steps: int = 1) -> float | None:
    """The weighted sum of the scores, or None if one is missing. Behind a closed gate only penalties count."""
    if rollout.failure:
        return None
    terms = [graders[name].weight.at(step, steps) * (score.value or 0.0) for name, score in rollout.scores.items()]
    return sum(terms) if passes_gates(rollout, graders) else sum(min(0.0, term) for term in terms)


class FailureBudget:
    """Stops a run in which too many of an environment's recent episodes got no reward."""

    def __init__(self, max_rate: float, window: int) -> None:
        self._max_rate = max_rate
        self._window = window
        self._recent: dict[str, deque[str | None]] = {}

    def record(self, env: str, rollouts: Iterable[Outcome]) -> None:
        recent = self._recent.setdefault(env, deque(maxlen=self._window))
        news = [rollout.failure for rollout in rollouts if not rollout.lost]  # Restarts have their own limit.
        recent.extend(news)
        if not any(news):
            return
        causes = Counter(filter(None, recent))
        if causes.total() > self._max_rate * self._window:
            raise RunError(
                f"{causes.total()} of the last {len(recent)} episodes of envs.{env} got no reward. "
                f"Most often, {causes.most_common(1)[0][0]}\n"
                "Correct that, and the same command resumes. The run's logs folder has the tracebacks."
            )
