"""A source of batches from rows, each once in an epoch."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from rl.core.sequences import Sequence
from rl.core.types import Draw
from rl.data.mixture import Mixture
from rl.learner.step import Objective
from rl.orchestrator.ledger import ledger_line
from rl.trainer.batches import Batch
from rl.trainer.prepared import Example

Update = Callable[[list[Sequence]], Awaitable[tuple[list[Sequence], Objective]]]


class ExampleSource:
    """See `BatchSource`. `update` gives a batch's sequences their weights, and its objective."""

    samples = False

    def __init__(self, name: str, examples: dict[str, Example], batch_size: int, seed: int, update: Update) -> None:
        self._name, self._examples, self._seed, self._update = name, examples, seed, update
        self._size = min(batch_size, len(examples))
        self.restore(None, 0, {})

    async def wait(self) -> None:
        """A batch is always ready."""

    async def take(self, step: int) -> Batch:
        draws: list[Draw] = []
        ledger = []
        while len(draws) < self._size:
            draw = self._order.draw({self._name: 1})
            ledger.append(ledger_line(draw, self._passed_over.get(draw)))
            if draw not in self._passed_over:
                draws.append(draw)
        sequences, objective = await self._update([self._examples[draw.task].sequence for draw in draws])
        return Batch([sequences], objective, {"examples": len(draws), "epoch": draws[-1].epoch}, ledger=ledger)

    def queues(self) -> dict[str, int]:
        return {}

    def state(self) -> dict[str, Any]:
        return self._order.state()

    async def halt(self) -> None:
        """Nothing is in progress between batches."""

    def restore(self, state: dict[str, Any] | None, step: int, passed_over: Mapping[Draw, str]) -> None:
        self._order, self._passed_over = Mixture({self._name: list(self._examples)}, self._seed), passed_over
        if state:
            self._order.restore(state)
