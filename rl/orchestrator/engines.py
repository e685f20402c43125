"""The engines, and keeping each at the newest version."""

import dataclasses
from collections.abc import Callable

from rl.config.schema import RolloutConfig
from rl.core.errors import Superseded
from rl.core.types import derive_seed
from rl.engine.protocol import EngineSpec, UpdateReport
from rl.engine.router import Router
from rl.orchestrator.activity import Activity
from rl.orchestrator.fleet import START_TIMEOUT_S, Fleet
from rl.orchestrator.learner import Learner
from rl.orchestrator.remote import Remote, together
from rl.weights.collective import Membership
from rl.weights.release import Release, relay_for

_UPDATE_TIMEOUT_S = 1800
_BROADCAST_TIMEOUT_S = 60
_RELAY_PATIENCE_S = 2


class Engines:
    """Each engine fetches by itself. A slow one skips to the newest version, and holds nobody up."""

    def __init__(
        self, fleet: Fleet, spec: EngineSpec, config: RolloutConfig, activity: Activity, warn: Callable[[str], None]
    ) -> None:
        self.remotes = fleet.spawn_all("engine")
        self.versions: dict[str, int] = {}
        """The version of each engine that has received one."""
        self.on_update: Callable[[], None] = lambda: None
        self.router = Router()
        self.update_s = 0.0
        """How long the last update took to arrive and load."""
        self._spec = spec
        self._config, self._warn = config, warn
        self._broadcasts = config.transport == "collective"
        self._addresses: dict[str, str] = {}
        self._fetchers: list[str] = []  # The addresses of those that have begun on the newest version, in order.
        self._activity = activity
        self._newest: Release | None = None
        self._updating: set[str] = set()
        self._reports: list[UpdateReport] = []

    async def start(self) -> None:
        specs = (dataclasses.replace(self._spec, seed=derive_seed(self._spec.seed, r.name)) for r in self.remotes)
        addresses = await together(
            engine.call("start", spec, timeout_s=START_TIMEOUT_S)
            for engine, spec in zip(self.remotes, specs, strict=True)
        )
        self._addresses = {engine.name: address for engine, address in zip(self.remotes, addresses, strict=True)}

    async def offer(self, release: Release, learner: Learner) -> None:
        groups: list[Membership] = []
        if self._broadcasts and not self._updating:  # A broadcast would wait for an engine that is behind.
            groups = await learner.broadcast(len(self.remotes), _BROADCAST_TIMEOUT_S)
        self._newest, self._fetchers = release, []
        for member, engine in enumerate(self.remotes, 1):
            if engine.name not in self._updating:
                self._updating.add(engine.name)
                places = [dataclasses.replace(group, member=member) for group in groups]
                self._activity.spawn(self._catch_up(engine, release, places))

    async def settled(self) -> None:
        """Waits until every engine holds the newest version."""
        await self._activity.until(lambda: not self._updating)

    @property
    def take_turns(self) -> bool:
        return self._spec.sleeps

    async def set_asleep(self, asleep: bool) -> None:
        await self.settled()  # A sleeping engine has nowhere to load weights into.
        await together(engine.call("set_asleep", asleep, timeout_s=_UPDATE_TIMEOUT_S) for engine in self.remotes)

    def take_reports(self) -> list[UpdateReport]:
        reports, self._reports = self._reports, []
        return reports

    async def _catch_up(self, engine: Remote, release: Release, groups: list[Membership]) -> None:
        while True:
            try:
                await self._update(engine, release, groups)
            except Superseded:
                await self._activity.until(lambda known=release: self._newest is not known)  # type: ignore[misc]
            if self._newest is None or self._newest is release:
                break
            release, groups = self._newest, []
        self._updating.remove(engine.name)

    async def _update(self, engine: Remote, release: Release, groups: list[Membership]) -> None:
        relay = relay_for(self._fetchers, _RELAY_PATIENCE_S)
        self._fetchers.append(self._addresses[engine.name])
        recompute = self._config.kv_cache == "recompute"
        report = await engine.call("update", release, recompute, relay, groups, timeout_s=_UPDATE_TIMEOUT_S)
        if report.broadcast_fault and self._broadcasts:
            self._broadcasts = False
            self._warn(f"The collective transport failed, so weights now travel over ZeroMQ: {report.broadcast_fault}")
        self._reports.append(report)
        self.update_s = report.transfer_s + report.pause_s
        self.router.observe(engine.name, report.requests)
        self.versions[engine.name] = release.version
        self.on_update()
