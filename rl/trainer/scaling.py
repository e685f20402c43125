"""`rl scale`: changing the number of a live run's engines. The request travels through the run folder."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING

from rl.core.disk import write_atomically
from rl.core.errors import RunError, UserError
from rl.core.events import Report
from rl.runs.folder import RunFolder

if TYPE_CHECKING:
    from rl.orchestrator.engine_pool import EnginePool

_POLL_S = 1.0
_ANSWER_S = 120


def request_engines(run: RunFolder, count: int) -> None:
    """Returns once the run has taken the request up."""
    run = next((stage for stage in run.stages().values() if stage.is_locked()), run)
    info = run.info()
    if info.get("status") != "running" or not run.is_locked():
        raise UserError(
            f"No run is going on in {run.path}.\nTo start one with {count} engines, add rollout.engines={count}."
        )
    obstacles = {
        "needs at least one engine": count < 1,
        "has no engines": not info.get("backend"),
        "has an engine beside each learner rank": info.get("shares_gpus"),
        "is deterministic, which takes exactly one engine": run.recipe().get("deterministic"),
    }
    if why := next((why for why, holds in obstacles.items() if holds), None):
        raise UserError(f"The run in {run.path} {why}.\nIt goes on unchanged.")
    write_atomically(run.wanted_engines, str(count))
    deadline = time.monotonic() + _ANSWER_S
    while run.wanted_engines.exists():
        if time.monotonic() > deadline:
            raise RunError(f"The run has not answered in {_ANSWER_S} s. If it is still starting, it will do so later.")
        time.sleep(_POLL_S / 5)


async def follow_requests(run: RunFolder, engines: EnginePool, report: Report) -> None:
    while True:
        await asyncio.sleep(_POLL_S)
        if run.wanted_engines.exists():
            taken = run.wanted_engines.replace(run.wanted_engines.with_suffix(".taken"))
            count = int(taken.read_text())
            taken.unlink()
            report("scale", f"Going from {engines.count} engines to {count}.", engines=count)
            engines.resize(count)
