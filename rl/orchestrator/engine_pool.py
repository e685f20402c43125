"""The engines: which are in service, and keeping each at the newest version, verified."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from rl.config.resilience import GuardConfig
from rl.config.rollout import RolloutConfig
from rl.core.concurrency import together
from rl.core.errors import NoWeights, RunError, Superseded
from rl.core.types import derive_seed
from rl.engine.protocol import EngineSpec, UpdateReport
from rl.engine.router import Router
from rl.orchestrator.learner_pool import LearnerPool
from rl.orchestrator.placement import Role
from rl.orchestrator.runtime.actor import START_TIMEOUT_S, Actor, ActorLost
from rl.orchestrator.supervisor import Supervisor
from rl.weights.manifest import WeightManifest, relay_for
from rl.weights.probe import Probe, gap

_UPDATE_TIMEOUT_S = 1800
_RELAY_PATIENCE_S = 2


@dataclass
class _Sync:
    """The version that engines are to load."""

    manifest: WeightManifest
    learner: LearnerPool | None
    expected: list[float] | None
    """The learner's scores of the probe, if this version is to be checked."""
    is_trained: bool
    fetchers: list[str] = field(default_factory=list)
    """The addresses of the engines that have begun on it, in order."""


@dataclass
class _Engine:
    """What the driver knows of an engine that is up."""

    actor: Actor
    address: str
    untrained: list[float]
    version: int = -1
    alias: str | None = None
    """Its name while it is in service. Each return gets a new one, so that no worker can miss an absence."""
    verified: bool = False
    suspect: bool = False
    """Whether its next update must be a full one."""
    failed_probe: bool = False
    direct_failed: bool = False
    """Whether it has given up taking weights straight from this learner's devices."""


class EnginePool:
    """Each engine fetches by itself. A slow one skips to the newest version, and holds nobody up."""

    def __init__(
        self,
        supervisor: Supervisor,
        spec: EngineSpec,
        rollout: RolloutConfig,
        guard: GuardConfig,
        probe: Probe | None,
        role: Role = "engine",
    ) -> None:
        self.in_service: dict[str, Actor] = {}
        """The engines in service, by alias."""
        self.versions: dict[str, int] = {}
        """The version of each of those, unless it has been withdrawn."""
        self.on_update: Callable[[], None] = lambda: None
        self.on_membership: Callable[[], None] = lambda: None
        self.router = Router()
        self.update_s = 0.0
        """How long the last update took to arrive and load."""
        self.probe_gaps: dict[str, tuple[float, float]] = {}
        """Each engine's latest distance from the learner, and its tolerance."""
        self._supervisor, self._background, self._report = supervisor, supervisor.background, supervisor.report
        self._spec, self._probe, self._role = spec, probe, role
        self._recomputes = rollout.kv_cache == "recompute"
        self._reloads_on_mismatch = guard.weights == "act"
        self._direct = supervisor.runtime.placement.transport is not None and role == "engine"
        self._may_load = True
        self._keepers: dict[int, asyncio.Task[None]] = {}
        self._up: dict[str, _Engine] = {}
        self._aliases = itertools.count()
        self._sync: _Sync | None = None
        self._new_version = asyncio.Event()
        self._withdrawn = -1
        self._asleep = self._as_loaded = False
        self._reports: list[UpdateReport] = []

    @property
    def count(self) -> int:
        return sum(not keeper.done() for keeper in self._keepers.values())

    @property
    def actors(self) -> list[Actor]:
        return [engine.actor for engine in self._up.values()]

    async def start(self, after: Awaitable[object] | None = None) -> None:
        """The actors start at once, but touch no device before `after` has ended."""
        self._may_load = after is None
        self.resize(len(self._supervisor.runtime.placement.of(self._role)))
        if after:
            await after
        self._may_load = True
        self._background.notify()
        await self._background.until(lambda: len(self._up) == self.count)

    def resize(self, count: int) -> None:
        """Generations on an engine that leaves go on elsewhere."""
        for index in [index for index, keeper in self._keepers.items() if index >= count or keeper.done()]:
            self._keepers.pop(index).cancel()
        for index in sorted(set(range(count)) - self._keepers.keys()):
            self._keepers[index] = self._supervisor.keep(
                self._supervisor.runtime.placement.engine(index, self._role), self._start, self._serve
            )

    @property
    def unverified(self) -> bool:
        return len(self._up) < self.count or not all(engine.verified for engine in self._up.values())

    async def sync_weights(
        self, manifest: WeightManifest, learner: LearnerPool | None, expected: list[float] | None, is_trained: bool
    ) -> None:
        for engine in self._up.values() if expected else ():  # One that skips this version is probed on a later one.
            engine.verified = False
        self._sync = _Sync(manifest, learner, expected, is_trained)
        self._new_version.set()
        self._new_version.clear()

    def serve_as_loaded(self) -> None:
        """Where there is no learner: engines serve the weights that they started with, as version 0."""
        self._as_loaded = True
        for engine in self._up.values():
            self._enter(engine, UpdateReport(0, 0, 0.0, 0.0))

    def withdraw(self) -> None:
        """The learner is going back, so nothing more may begin on the versions so far."""
        self._withdrawn = self._sync.manifest.version if self._sync else self._withdrawn
        self._sync = None
        self.versions.clear()
        for engine in self._up.values():
            engine.verified = engine.direct_failed = False
            self._background.spawn(self._supervisor.tell(engine.actor, "abandon", self._withdrawn))

    def _level(self) -> bool:
        newest = self._sync.manifest.version if self._sync else -1
        return all(engine.version >= newest for engine in self._up.values())

    async def settled(self) -> None:
        """Waits until there is an engine, and every one holds the newest version."""
        await self._background.until(lambda: self._up and self._level())

    @property
    def take_turns(self) -> bool:
        return self._spec.sleeps

    async def set_asleep(self, asleep: bool) -> None:
        if asleep == self._asleep:
            return
        if asleep:  # A sleeping engine has nowhere to load weights into, and a starting one needs the GPU.
            await self._background.until(lambda: len(self._up) == self.count and self._level())
            self._asleep = True
        await together(self._supervisor.tell(r, "set_asleep", asleep, timeout_s=_UPDATE_TIMEOUT_S) for r in self.actors)
        self._asleep = asleep
        self._background.notify()

    def states(self) -> dict[str, dict[str, float]]:
        """The figures of each engine in service."""
        return {
            name: {"version": engine.version, **(self._supervisor.heartbeats.get(name) or {})}
            | ({"gap": self.probe_gaps[name][0]} if name in self.probe_gaps else {})
            for name, engine in self._up.items()
            if engine.alias
        }

    def take_reports(self) -> list[UpdateReport]:
        reports, self._reports = self._reports, []
        return reports

    async def _start(self, actor: Actor) -> None:
        spec = dataclasses.replace(self._spec, name=actor.name, seed=derive_seed(self._spec.seed, actor.name))
        address = await start_engine(self._supervisor, actor, spec, lambda: self._may_load and not self._asleep)
        untrained = await actor.call("score", self._probe.ids, timeout_s=START_TIMEOUT_S) if self._probe else []
        self._up[actor.name] = _Engine(actor, address, untrained)
        self._background.notify()

    async def _serve(self, actor: Actor) -> None:
        engine, superseded = self._up[actor.name], -1
        try:
            if self._as_loaded:
                self.serve_as_loaded()
            while True:
                while not self._sync or self._sync.manifest.version <= max(engine.version, superseded):
                    await self._new_version.wait()
                sync = self._sync
                try:
                    report = await self._update(engine, sync)
                except Superseded:
                    superseded = sync.manifest.version
                    continue
                except NoWeights as error:
                    # A learner at work may be the one that is stuck, and it has a deadline.
                    if not (sync.learner and sync.learner.is_busy):
                        raise
                    self._report("transport", f"{actor.name} is asking again. {error}")
                    continue
                if sync.manifest.version <= self._withdrawn:
                    superseded = sync.manifest.version
                elif await self._passes(engine, sync, report):
                    self._enter(engine, report)
        finally:
            if self._up.get(actor.name) is engine:
                del self._up[actor.name]
            self.probe_gaps.pop(actor.name, None)
            self._leave(engine)

    async def _update(self, engine: _Engine, sync: _Sync) -> UpdateReport:
        name = engine.actor.name
        direct = self._direct and not (engine.suspect or engine.direct_failed)
        relay = None if engine.suspect or direct else relay_for(sync.fetchers, _RELAY_PATIENCE_S)
        if relay and not any(other.address == relay.address for other in self._up.values()):
            relay = None
        if not direct:
            sync.fetchers.append(engine.address)
        probe = self._probe.ids if self._probe and sync.expected else None
        how = self._recomputes, relay, direct, probe, engine.suspect
        began = time.monotonic()
        report: UpdateReport = await engine.actor.call("update", sync.manifest, *how, timeout_s=_UPDATE_TIMEOUT_S)
        arrived, who = began + report.transfer_s, f"{name}, version {report.version}"
        self._supervisor.timeline.add("transfer", who, began, arrived)
        self._supervisor.timeline.add("loading", who, arrived, time.monotonic())
        if report.direct_fault and sync.manifest.version > self._withdrawn:
            engine.direct_failed = True
            text = f"{name} now gets its weights through the host, because the direct way failed: {report.direct_fault}"
            self._report("transport", text, actor=name)
        if report.bad_chunks:
            text = (
                f"{report.bad_chunks} chunks of version {report.version} reached {name} damaged, and were sent again."
            )
            self._report("bad_chunk", text, actor=name)
        self._reports.append(report)
        return report

    async def _passes(self, engine: _Engine, sync: _Sync, report: UpdateReport) -> bool:
        """If not, the engine is out of service, and must load the version again in full."""
        reloaded, engine.suspect, name = engine.failed_probe, False, engine.actor.name
        if not (self._probe and sync.expected and report.probe):
            return True
        found, tolerance = gap(report.probe, sync.expected), self._probe.tolerance(engine.untrained)
        self.probe_gaps[name] = found, tolerance
        acts = self._reloads_on_mismatch
        if found > tolerance:
            text = (
                f"{name} and the learner disagree on version {report.version}: their log-probabilities differ by "
                f"{found:.2g}, and the tolerance is {tolerance:.2g}"
            )
            then = ". Loading it again in full." if acts and not reloaded else "."
            self._report("weight_mismatch", text + then, actor=name, version=report.version, gap=found)
        engine.failed_probe = found > tolerance and acts
        if not engine.failed_probe:
            engine.verified |= sync.is_trained
            return True
        if reloaded:
            raise RunError(
                f"{name} disagrees with the learner even after a full reload, so it does not apply the weights as "
                "they are sent.\nTry another rollout.backend. If the gap is rounding, raise guard.weights_tolerance."
            )
        engine.suspect, engine.verified = True, False
        self._supervisor.engines_lost += 1
        self._leave(engine)
        await engine.actor.call("forget", "", timeout_s=_UPDATE_TIMEOUT_S)
        return False

    def _enter(self, engine: _Engine, report: UpdateReport) -> None:
        if engine.alias is None:
            engine.alias = f"{engine.actor.name}/{next(self._aliases)}"
            self.in_service[engine.alias] = engine.actor
            self.on_membership()
        engine.version = self.versions[engine.alias] = report.version
        self.update_s = report.transfer_s + report.pause_s
        self.router.observe(engine.alias, report.requests)
        self._background.notify()
        self.on_update()

    def _leave(self, engine: _Engine) -> None:
        if engine.alias:
            del self.in_service[engine.alias]
            self.versions.pop(engine.alias, None)
            engine.alias = None
            self.on_membership()
        self._background.notify()


async def start_engine(
    supervisor: Supervisor, actor: Actor, spec: EngineSpec, may_load: Callable[[], bool] = lambda: True
) -> str:
    """Returns its address. If vLLM fails with its defaults for GPUs, the next actor runs it as a CPU would."""
    defaults_work = supervisor.gpu_defaults_work.get(actor.name)
    spec = dataclasses.replace(spec, conservative=defaults_work is False)
    await actor.call("import_libraries", spec, timeout_s=START_TIMEOUT_S)
    await supervisor.background.until(may_load)
    try:
        address = await actor.call("start", spec, timeout_s=START_TIMEOUT_S)
    except RunError as error:
        if defaults_work or not spec.overlaps_steps:
            raise
        supervisor.gpu_defaults_work[actor.name] = False
        # A new process, because a failed vLLM does not give its GPU's memory back.
        cause = str(error).splitlines()[0].rstrip(".")
        raise ActorLost(
            f"{cause}. In case vLLM's defaults are the cause, it gives way to its older, slower runner"
        ) from error
    supervisor.gpu_defaults_work.setdefault(actor.name, True)
    return address
