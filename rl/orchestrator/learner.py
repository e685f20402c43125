"""The learner's ranks, as one object."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import ray

from rl.core.errors import UserError
from rl.core.sequences import Sequence
from rl.learner.rank import LearnerSpec
from rl.learner.step import Objective, Outputs
from rl.orchestrator.fleet import START_TIMEOUT_S, Fleet
from rl.orchestrator.remote import together
from rl.weights.collective import Membership
from rl.weights.release import Release


class Learner:
    def __init__(self, fleet: Fleet, spec: LearnerSpec) -> None:
        self._spec = spec
        self._ranks = fleet.spawn_all("learner")
        self._groups: list[Membership] = []

    async def start(self, run_dir: Path) -> str | None:
        """Returns why prefix trees are not in use, if they are not."""
        await self._require_shared(run_dir)
        at = await self._ranks[0].call("call", "open", timeout_s=START_TIMEOUT_S)
        await together(
            rank.call("call", "join", self._spec, at, index, timeout_s=START_TIMEOUT_S)
            for index, rank in enumerate(self._ranks)
        )
        return (await self._all("build", self._spec, timeout_s=START_TIMEOUT_S))[0]

    async def _require_shared(self, run_dir: Path) -> None:
        with tempfile.NamedTemporaryFile(dir=run_dir, prefix=".shared-") as mark:
            seen = await self._all("sees", Path(mark.name), timeout_s=START_TIMEOUT_S)
        if not all(seen):
            raise UserError(
                f"run_dir: the node of learner rank {seen.index(False)} cannot see {run_dir}, so no checkpoint "
                "would be whole.\nPut run_dir on a file system that the nodes share."
            )

    async def _all(self, method: str, *arguments: Any, timeout_s: float | None = None) -> list[Any]:
        timeout_s = timeout_s or self._spec.config.timeout_s
        return await together(rank.call("call", method, *arguments, timeout_s=timeout_s) for rank in self._ranks)

    async def score(self, sequences: list[Sequence], temperature: float, reference: bool = False) -> list[Outputs]:
        """Each sequence's `logprobs`, `entropy` and a critic's `values`."""
        return (await self._all("score", ray.put(sequences), temperature, reference))[0]

    async def release_memory(self) -> None:
        await self._all("release_memory")

    async def update(
        self, sequences: list[Sequence], objective: Objective, rates: dict[str, float]
    ) -> dict[str, float]:
        """One optimizer update. Returns `grad_norm`, and the step's sums over all ranks."""
        results = await self._all("update", ray.put(sequences), objective, rates)
        sums: Counter[str] = Counter()
        for rank_sums, _ in results:
            sums.update(rank_sums)
        return {**sums, "grad_norm": results[0][1]}

    async def publish(self, version: int) -> Release:
        results = await self._all("publish")
        return Release(version, results[0][0], tuple(part for _, part in results))

    async def broadcast(self, engines: int, timeout_s: float) -> list[Membership]:
        """Has each rank start to send what it last published. Returns their groups."""
        if not self._groups:
            # Engines take the ranks in turn, so each may have to wait for all those before it.
            places, device = enumerate(await self._all("open"), 1), self._spec.device
            self._groups = [Membership(at, 0, 1 + engines, device, turn * timeout_s) for turn, at in places]
        pairs = zip(self._ranks, self._groups, strict=True)
        await together(rank.call("call", "broadcast", group, timeout_s=timeout_s) for rank, group in pairs)
        return self._groups

    async def save(self, folder: Path) -> None:
        await self._all("save", folder)

    async def load(self, folder: Path) -> None:
        await self._all("load", folder)

    async def export(self, folder: Path) -> None:
        await self._all("export", folder)
