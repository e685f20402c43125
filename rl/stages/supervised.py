"""The SFT stage: a source of batches from demonstrations."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rl.algorithms.credit import weigh
from rl.algorithms.objective import Likelihood
from rl.config.schema import Recipe
from rl.core.types import Draw
from rl.data.mixture import Mixture
from rl.orchestrator.engines import Engines
from rl.orchestrator.learner import Learner
from rl.orchestrator.ledger import ledger_line
from rl.stages.evaluation import Evaluation
from rl.stages.loop import Batch, learners_turn
from rl.stages.prepared import Demonstrations
from rl.telemetry.statistics import student_interval


class DemonstrationSource:
    samples = False

    def __init__(self, recipe: Recipe, data: Demonstrations, learner: Learner, engines: Engines | None) -> None:
        assert recipe.sft
        self._size = min(recipe.sft.batch_size, len(data.train))
        self._data = data
        self._learner, self._engines = learner, engines
        self._seed = recipe.seed
        self.restore(None, 0, {})

    async def wait(self) -> None:
        """A batch is always ready."""

    async def take(self, step: int) -> Batch:
        draws: list[Draw] = []
        ledger = []
        while len(draws) < self._size:
            reason = self._passed_over.get(draw := self._order.draw({self._data.name: 1}))
            ledger.append(ledger_line(draw, reason))
            draws += [] if reason else [draw]
        sequences = weigh([self._data.train[draw.task] for draw in draws])
        return Batch([sequences], Likelihood(), {"examples": len(draws), "epoch": draws[-1].epoch}, ledger=ledger)

    def state(self) -> dict[str, Any]:
        return self._order.state()

    async def halt(self) -> None:
        """Nothing is in progress between batches."""

    def restore(self, state: dict[str, Any] | None, step: int, passed_over: Mapping[Draw, str]) -> None:
        self._order, self._passed_over = Mixture({self._data.name: list(self._data.train)}, self._seed), passed_over
        if state:
            self._order.restore(state)

    async def evaluate(self, version: int) -> Evaluation:
        """Higher scores are better everywhere, so the score is the log-probability of a token, and not the loss."""
        async with learners_turn(self._learner, self._engines):
            means = [
                float(outputs["logprobs"].mean()) for outputs in await self._learner.score(self._data.held_out, 1.0)
            ]
        low, high = student_interval(means)
        row = {"env": self._data.name, "score": fmean(means), "n": len(means), "ci_low": low, "ci_high": high}
        return Evaluation([row | {"samples": 1, "failed": 0, "loss": -fmean(means)}], [])
