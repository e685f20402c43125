"""Changing what users are served: by a promotion, or by a rollback."""

import asyncio
from statistics import fmean

from rl.core.concurrency import in_thread
from rl.runs.folder import RunFolder
from rl.runs.storage.lineage import Lineage, weights_of, withdrawal
from rl.workflows.serving.metrics import ServeMetrics
from rl.workflows.serving.servers import Servers


class Releases:
    """`served.json` changes first, so after a kill the server comes back with what was last decided."""

    def __init__(self, run: RunFolder, servers: Servers, metrics: ServeMetrics, hardware: str) -> None:
        self.lineage = Lineage.read(run)
        self.lock = asyncio.Lock()
        """Held from reading `lineage` to recording the next one."""
        self.serving: int | None = None
        self.hardware = hardware
        self._run, self._servers, self._metrics, self._swapping = run, servers, metrics, asyncio.Lock()

    async def record(self, lineage: Lineage) -> None:
        lineage.write(self._run)
        self.lineage = lineage
        await asyncio.shield(
            self._servers.background.spawn(self._swap())
        )  # It goes on if the learner is lost meanwhile.

    async def _swap(self) -> None:
        async with self._swapping:
            if self.serving != (lineage := self.lineage).step:
                probe = lineage.served.probe if lineage.served.hardware == self.hardware else None
                await self._servers.serve(await in_thread(weights_of, self._run, lineage.step), probe)
                self.serving = lineage.step
        self._metrics.step.set(lineage.step)
        for env, scores in lineage.served.scores.items():
            self._metrics.score.labels(env).set(fmean(scores.values()))

    def announce(self, decision: str, text: str) -> None:
        self._metrics.decisions.labels(decision).inc()
        self._servers.report(decision, text, served=self.lineage.step)

    async def roll_back(self, to: int | None) -> int:
        async with self.lock:
            before = self.lineage.step
            await self.record(await in_thread(self.lineage.rolled_back, self._run, to))
            self.announce("withdrawn", withdrawal(before, self.lineage.step))
            return self.lineage.step
