"""The order in which tasks are drawn."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl.core.errors import UserError
from rl.core.types import Draw, derive_seed
from rl.data.curriculum import TieFilter
from rl.data.own_curriculum import OwnCurriculum


class Mixture:
    """Draws from each environment in proportion to its weight, each task once an epoch, without end."""

    def __init__(
        self,
        task_ids: Mapping[str, list[str]],
        seed: int,
        tie_filter: TieFilter | None = None,
        curricula: Mapping[str, OwnCurriculum] | None = None,
    ) -> None:
        """`curricula` pick the tasks of their environments instead."""
        self._tie_filter, self._curricula = tie_filter or TieFilter({}, seed), curricula or {}
        self._ids = {env: ids for env, ids in task_ids.items() if ids}
        self._seed = seed
        self._drawn = dict.fromkeys(self._ids, 0)
        self._credit = dict.fromkeys(self._ids, 0.0)
        self._orders: dict[str, tuple[int, np.ndarray]] = {}

    def draw(self, weights: Mapping[str, float], step: int = 0) -> Draw:
        # Smooth weighted round-robin: shares are right within one draw, so every batch has the mix.
        if not (active := [env for env in self._ids if weights[env] > 0]):
            raise UserError("envs: every weight has fallen to 0.\nGive one schedule a `final` value above 0.")
        total = sum(weights[env] for env in active)
        for env in active:
            self._credit[env] += weights[env] / total
        env = max(active, key=self._credit.__getitem__)
        self._credit[env] -= 1
        if env in self._curricula:  # It may have taken over at a resume, so its epochs follow those begun before.
            return self._curricula[env].draw(step, first_epoch=math.ceil(self._drawn[env] / len(self._ids[env])))
        while True:
            epoch, position = divmod(self._drawn[env], len(self._ids[env]))
            self._drawn[env] += 1
            if self._tie_filter.wants(draw := Draw(env, self._ids[env][self._order(env, epoch)[position]], epoch)):
                return draw

    def _order(self, env: str, epoch: int) -> np.ndarray:
        if env not in self._orders or self._orders[env][0] != epoch:
            random = np.random.default_rng(derive_seed(self._seed, env, epoch))
            self._orders[env] = epoch, random.permutation(len(self._ids[env]))
        return self._orders[env][1]

    def state(self) -> dict[str, Any]:
        return {
            "drawn": dict(self._drawn),
            "credit": dict(self._credit),
            "curriculum": self._tie_filter.state(),
            "own_curricula": {env: curriculum.state() for env, curriculum in self._curricula.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn |= state["drawn"]
        self._credit |= state["credit"]
        self._tie_filter.restore(state["curriculum"])
        for env, saved in state.get("own_curricula", {}).items():
            if env in self._curricula:
                self._curricula[env].restore(saved)
