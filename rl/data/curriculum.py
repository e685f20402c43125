"""Drawing less of what is always or never solved."""

from collections.abc import Iterable, Mapping
from typing import Any

from rl.core.types import Draw, derive_seed

_HALVING = 4  # Repeats of one score after which a task is drawn half as often.


class TieFilter:
    """`floors` has the least chance of a task of each environment that uses it, so that none is lost for good."""

    def __init__(self, floors: Mapping[str, float], seed: int) -> None:
        self._floors, self._seed = floors, seed
        self._streaks: dict[str, dict[str, tuple[float | None, int]]] = {env: {} for env in floors}

    def record(self, draw: Draw, scores: Iterable[float | None]) -> None:
        if draw.env not in self._floors or not (values := list(scores)):
            return
        last, repeats = self._streaks[draw.env].pop(draw.task, (None, 0))
        if len(set(values)) == 1:
            self._streaks[draw.env][draw.task] = values[0], len(values) + (repeats if last == values[0] else -1)

    def wants(self, draw: Draw) -> bool:
        if not (streak := self._streaks.get(draw.env, {}).get(draw.task)):
            return True
        chance = max(self._floors[draw.env], _HALVING / (_HALVING + streak[1]))
        return derive_seed(self._seed, "curriculum", *draw) / 2**63 < chance

    def state(self) -> dict[str, Any]:
        return {env: dict(streaks) for env, streaks in self._streaks.items()}

    def restore(self, state: dict[str, Any]) -> None:
        self._streaks |= {env: dict(state[env]) for env in self._floors if env in state}
