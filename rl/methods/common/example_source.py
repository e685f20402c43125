"""The stages that train on rows: a source of batches for any of their methods."""

from collections.abc import Mapping
from typing import Any

from rl.config.recipe import Recipe
from rl.config.stage import RowStage
from rl.core.types import Draw
from rl.data.mixture import Mixture
from rl.orchestrator.engine_pool import EnginePool
from rl.orchestrator.learner_pool import LearnerPool
from rl.orchestrator.ledger import ledger_line
from rl.trainer.batches import Batch
from rl.trainer.evaluation import Evaluation
from rl.trainer.loop import learners_turn
from rl.trainer.prepared import Examples


class ExampleSource:
    samples = False

    def __init__(self, recipe: Recipe, data: Examples, learner: LearnerPool, engines: EnginePool | None) -> None:
        assert isinstance(recipe.stage, RowStage)
        self._size = min(recipe.stage.batch_size, len(data.train))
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
        sequences = [self._data.train[draw.task].sequence for draw in draws]
        await self._data.method.prepare(sequences, self._learner)
        update, objective = self._data.method.update(sequences)
        return Batch([update], objective, {"examples": len(draws), "epoch": draws[-1].epoch}, ledger=ledger)

    def state(self) -> dict[str, Any]:
        return self._order.state()

    async def halt(self) -> None:
        """Nothing is in progress between batches."""

    def restore(self, state: dict[str, Any] | None, step: int, passed_over: Mapping[Draw, str]) -> None:
        self._order, self._passed_over = Mixture({self._data.name: list(self._data.train)}, self._seed), passed_over
        if state:
            self._order.restore(state)

    async def evaluate(self, version: int) -> Evaluation:
        data, sequences = self._data, [example.sequence for example in self._data.held_out]
        async with learners_turn(self._learner, self._engines):
            await data.method.prepare(sequences, self._learner)
            outputs = await self._learner.score(sequences, 1.0)
        row = data.method.summarise(list(data.train.values()), data.held_out, outputs)
        return Evaluation([{"env": data.name, **row, "samples": 1, "failed": 0}], [])
