"""Monitoring every actor, and restarting one that dies or stops responding, until a fault repeats."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from rl.config.resilience import SupervisionConfig
from rl.core.concurrency import first
from rl.core.errors import RunError, UserError
from rl.core.events import Report
from rl.orchestrator.background import BackgroundTasks
from rl.orchestrator.placement import ActorSpec
from rl.orchestrator.runtime.actor import START_TIMEOUT_S, Actor, ActorLost
from rl.orchestrator.runtime.protocol import Runtime
from rl.runs.monitoring.timeline import Timeline

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
_FORGIVEN_AFTER = 10  # Steps that the run had not reached before.
_SAME_ERRORS = 2
_ERRAND_S = 60
_ENGINES = ("engine", "frozen")

Duty = Callable[[Actor], Awaitable[None]]


class Supervisor:
    """The pools ask it to `keep` their actors running. Of the learner's restarts it only keeps count."""

    def __init__(
        self, runtime: Runtime, config: SupervisionConfig, background: BackgroundTasks, report: Report
    ) -> None:
        self.runtime, self.config, self.background, self.report = runtime, config, background, report
        self.stuck_s = math.inf if runtime.is_one_process else config.stuck_s  # A stuck thread cannot be killed.
        self.timeline = Timeline()
        self.heartbeats: dict[str, Any] = {}
        """What each actor said at its last heartbeat."""
        self.furthest_step, self.unit = 0, "steps"
        """The clock by which faults are forgiven, and what it counts."""
        self.engines_lost = 0
        self.gpu_defaults_work: dict[str, bool] = {}
        """For each engine that has tried, whether it started with vLLM's defaults for GPUs."""
        self._faults: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self._asked: dict[str, float] = {}
        self._verdicts: dict[str, tuple[Actor, asyncio.Future[RunError]]] = {}

    def keep(self, spec: ActorSpec, start: Duty, serve: Duty) -> asyncio.Task[None]:
        """Runs `start` and then `serve` for the actor, and again for each replacement. Cancelling the task ends it."""
        return self.background.spawn(self._keep(spec, start, serve))

    async def _keep(self, spec: ActorSpec, start: Duty, serve: Duty) -> None:
        again = has_worked = False
        while True:
            actor = self.runtime.spawn(spec, again)
            try:
                await self.announce(actor)
                await start(actor)
                has_worked = True
                await first(serve(actor), self._listen(actor), self._await_verdict(actor))
            except (RunError, UserError) as error:
                is_extra = spec not in self.runtime.placement.specs and spec.role != "writer"
                if is_extra and not has_worked:
                    log.warning("%s did not start", spec.name, exc_info=error)
                    self.report("restart", f"{error}\nThe run goes on without {spec.name}.", actor=spec.name)
                    return
                if not (has_worked or isinstance(error, ActorLost)):
                    raise
                self.engines_lost += spec.role in _ENGINES
                self.count(spec.name, error)
            finally:
                self.runtime.kill(actor)
            again = True

    async def announce(self, actor: Actor) -> None:
        """Waits for the runtime to find room for the actor."""
        place = await actor.call("place", timeout_s=START_TIMEOUT_S)
        self.report("start", f"{actor.name} is process {place['pid']} on {place['host']}", actor=actor.name, **place)

    async def _listen(self, actor: Actor) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._asked[actor.name] = asyncio.get_running_loop().time()
            try:
                self.heartbeats[actor.name] = await actor.require_alive(self.stuck_s)
            finally:
                if asyncio.get_running_loop().time() - self._asked.pop(actor.name) > HEARTBEAT_S:
                    self.background.notify()

    async def engine_was_away(self, lost_before: int) -> bool:
        """Whether one has been lost since that count, or is silent now. It waits until no engine is silent."""

        def silent() -> bool:
            late = asyncio.get_running_loop().time() - 2 * HEARTBEAT_S
            return any(name.startswith(_ENGINES) and asked < late for name, asked in self._asked.items())

        was_silent = silent()
        await self.background.until(lambda: not silent())
        return was_silent or self.engines_lost != lost_before

    async def _await_verdict(self, actor: Actor) -> NoReturn:
        self._verdicts[actor.name] = actor, asyncio.get_running_loop().create_future()
        raise await self._verdicts[actor.name][1]

    def condemn(self, actor: Actor, error: RunError) -> None:
        """Has the actor replaced, unless that has already happened."""
        current, verdict = self._verdicts.get(actor.name, (None, None))
        if current is actor and verdict and not verdict.done():
            verdict.set_result(error)

    async def tell(self, actor: Actor, method: str, *arguments: Any, timeout_s: float | None = None) -> None:
        """A call whose failure concerns only that actor."""
        try:
            await actor.call(method, *arguments, timeout_s=timeout_s or max(_ERRAND_S, self.stuck_s))
        except RunError as error:
            self.condemn(actor, error)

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
