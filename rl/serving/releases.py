"""Changing what users are served: by a promotion, or by a rollback."""

import asyncio
from statistics import fmean

from rl.core.events import Report
from rl.orchestrator.remote import in_thread
from rl.runs.folder import RunFolder
from rl.serving.lineage import Lineage, weights_of, withdrawal
from rl.serving.metrics import ServeMetrics
from rl.serving.servers import Servers


class Releases:
    """`served.json` changes first, so after a kill the server comes back with what was last decided."""

    def __init__(self, run: RunFolder, servers: Servers, report: Report, metrics: ServeMetrics) -> None:
        self.lineage = Lineage.read(run)
        self.lock = asyncio.Lock()
        """Held from reading `lineage` to recording the next one."""
        self.serving: int | None = None
        self._run, self._servers, self._report, self._metrics = run, servers, report, metrics

    async def record(self, lineage: Lineage) -> None:
        lineage.write(self._run)
        self.lineage = lineage
        if self.serving != lineage.step:
            await self._servers.serve(await in_thread(weights_of, self._run, lineage.step), lineage.served.probe)
            self.serving = lineage.step
        self._metrics.step.set(lineage.step)
        for env, scores in lineage.served.scores.items():
            self._metrics.score.labels(env).set(fmean(scores.values()))

    def announce(self, decision: str, text: str) -> None:
        self._metrics.decisions.labels(decision).inc()
        self._report(decision, text, served=self.lineage.step)

    async def roll_back(self, to: int | None) -> int:
        async with self.lock:
            before = self.lineage.step
            await self.record(await in_thread(self.lineage.rolled_back, self._run, to))
            self.announce("withdrawn", withdrawal(before, self.lineage.step))
            return self.lineage.step
