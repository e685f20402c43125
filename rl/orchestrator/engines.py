"""The engines, and keeping each at the newest version."""

import dataclasses
from collections.abc import Callable

from rl.core.errors import Superseded
from rl.core.types import derive_seed
from rl.engine.protocol import EngineSpec, UpdateReport
from rl.orchestrator.activity import Activity
from rl.orchestrator.fleet import START_TIMEOUT_S, Fleet
from rl.orchestrator.remote import Remote, together
from rl.weights.release import Release

_UPDATE_TIMEOUT_S = 1800


class Engines:
    """Each engine fetches by itself. A slow one skips to the newest version, and holds nobody up."""

    def __init__(self, fleet: Fleet, spec: EngineSpec, recompute: bool, activity: Activity) -> None:
        self.remotes = fleet.spawn_all("engine")
        self.versions: dict[str, int] = {}
        """The version of each engine that has received one."""
        self.on_update: Callable[[], None] = lambda: None
        self._spec = spec
        self._recompute = recompute
        self._activity = activity
        self._newest: Release | None = None
        self._updating: set[str] = set()
        self._reports: list[UpdateReport] = []

    async def start(self) -> None:
        specs = (dataclasses.replace(self._spec, seed=derive_seed(self._spec.seed, r.name)) for r in self.remotes)
        await together(
            engine.call("start", spec, timeout_s=START_TIMEOUT_S)
            for engine, spec in zip(self.remotes, specs, strict=True)
        )

    def offer(self, release: Release) -> None:
        self._newest = release
        for engine in self.remotes:
            if engine.name not in self._updating:
                self._updating.add(engine.name)
                self._activity.spawn(self._catch_up(engine))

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

    async def _catch_up(self, engine: Remote) -> None:
        while (release := self._newest) and self.versions.get(engine.name) != release.version:
            try:
                self._reports.append(await engine.call("update", release, self._recompute, timeout_s=_UPDATE_TIMEOUT_S))
            except Superseded:
                await self._activity.until(lambda: self._newest is not release)
                continue
            self.versions[engine.name] = release.version
            self.on_update()
        self._updating.remove(engine.name)
