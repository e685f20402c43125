"""Keeping an actor in each seat, until a fault repeats."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from rl.config.resilience import SupervisionConfig
from rl.core.errors import RunError, UserError
from rl.core.events import Report
from rl.orchestrator.background import Activity
from rl.orchestrator.placement import Seat
from rl.orchestrator.runtime.actor import ActorLost, Remote, first
from rl.orchestrator.runtime.ray.runtime import START_TIMEOUT_S, Fleet
from rl.runs.monitoring.timeline import Timeline

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
_FORGIVEN_AFTER = 10  # Steps that the run had not reached before.
_SAME_ERRORS = 2
_ERRAND_S = 60
_ENGINES = ("engine", "frozen")

Duty = Callable[[Remote], Awaitable[None]]


class Supervisor:
    def __init__(self, fleet: Fleet, config: SupervisionConfig, activity: Activity, report: Report) -> None:
        self.fleet, self.config, self.activity, self.report = fleet, config, activity, report
        self.timeline = Timeline()
        self.pulses: dict[str, Any] = {}
        """What each actor said at its last heartbeat."""
        self.furthest_step, self.unit = 0, "steps"
        """The clock by which faults are forgiven, and what it counts."""
        self.engines_lost = 0
        self.gpu_defaults_work: dict[str, bool] = {}
        """For each engine that has tried, whether it started with vLLM's defaults for GPUs."""
        self._faults: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self._asked: dict[str, float] = {}
        self._verdicts: dict[str, tuple[Remote, asyncio.Future[RunError]]] = {}

    def keep(self, seat: Seat, start: Duty, serve: Duty) -> asyncio.Task[None]:
        """Runs `start` and then `serve` for each actor in the seat. Cancelling the task empties the seat."""
        return self.activity.spawn(self._keep(seat, start, serve))

    async def _keep(self, seat: Seat, start: Duty, serve: Duty) -> None:
        again = has_worked = False
        while True:
            remote = self.fleet.spawn(seat, again)
            try:
                await self.announce(remote)
                await start(remote)
                has_worked = True
                await first(serve(remote), self._listen(remote), self._await_verdict(remote))
            except (RunError, UserError) as error:
                if not has_worked and seat not in self.fleet.plan.seats:
                    log.warning("%s did not start", seat.name, exc_info=error)
                    self.report("restart", f"{error}\nThe run goes on without {seat.name}.", actor=seat.name)
                    return
                if not (has_worked or isinstance(error, ActorLost)):
                    raise
                self.engines_lost += seat.role in _ENGINES
                self.count(seat.name, error)
            finally:
                self.fleet.kill(remote)
            again = True

    async def announce(self, remote: Remote) -> None:
        """Waits for Ray to find room for the actor."""
        place = await remote.call("place", timeout_s=START_TIMEOUT_S)
        self.report("start", f"{remote.name} is process {place['pid']} on {place['host']}", actor=remote.name, **place)

    async def _listen(self, remote: Remote) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._asked[remote.name] = time.monotonic()
            try:
                self.pulses[remote.name] = await remote.require_alive(self.config.stuck_s)
            finally:
                if time.monotonic() - self._asked.pop(remote.name) > HEARTBEAT_S:
                    self.activity.notify()

    async def engine_was_away(self, lost_before: int) -> bool:
        """Whether one has been lost since that count, or is silent now. It waits until no engine is silent."""

        def silent() -> bool:
            late = time.monotonic() - 2 * HEARTBEAT_S
            return any(name.startswith(_ENGINES) and asked < late for name, asked in self._asked.items())

        was_silent = silent()
        await self.activity.until(lambda: not silent())
        return was_silent or self.engines_lost != lost_before

    async def _await_verdict(self, remote: Remote) -> NoReturn:
        self._verdicts[remote.name] = remote, asyncio.get_running_loop().create_future()
        raise await self._verdicts[remote.name][1]

    def condemn(self, remote: Remote, error: RunError) -> None:
        """Has the actor replaced, unless that has already happened."""
        current, verdict = self._verdicts.get(remote.name, (None, None))
        if current is remote and verdict and not verdict.done():
            verdict.set_result(error)

    async def tell(self, remote: Remote, method: str, *arguments: Any, timeout_s: float | None = None) -> None:
        """A call whose failure concerns only that actor."""
        try:
            await remote.call(method, *arguments, timeout_s=timeout_s or max(_ERRAND_S, self.config.stuck_s))
        except RunError as error:
            self.condemn(remote, error)

    def count(self, name: str, error: Exception, actor: str = "", then: str = "Starting it again.") -> None:
        """Reports a restart, or raises if there have been too many."""
        log.warning("%s was lost", name, exc_info=error)
        faults = self._faults[name] = [f for f in self._faults[name] if f[0] > self.furthest_step - _FORGIVEN_AFTER]
        faults.append((self.furthest_step, str(error)))
        died = isinstance(error, ActorLost) or isinstance(error.__cause__, ActorLost)
        same = not died and sum(text == str(error) for _, text in faults) > _SAME_ERRORS
        if same or len(faults) > self.config.max_restarts:
            times = f"{len(faults)} times within {_FORGIVEN_AFTER} {self.unit}" if len(faults) > 1 else "once"
            raise RunError(
                f"{name} failed {times}, so the run ends. The last time: {error}\n"
                "Correct that, and the same command resumes from the last checkpoint."
            ) from error
        self.report("restart", f"{str(error).splitlines()[0].rstrip('.')}. {then}", actor=actor or name)
