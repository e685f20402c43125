"""Generating on a changing set of engines. A generation that is cut off goes on elsewhere, from its tokens."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from rl.core.errors import EngineLost
from rl.core.types import derive_seed
from rl.engine.client import EngineClient, EngineLink, OnTokens
from rl.engine.protocol import Output, Request, Sampling

log = logging.getLogger(__name__)

_RETRY_S = 0.5


@dataclass(frozen=True)
class Route:
    """Where a group's calls go."""

    engine: str = ""
    min_version: int = 0
    group: int | None = None
    """Keeps the group together if its engine is lost."""
    cohort: int | None = None
    max_losses: int | None = None
    """Gives up after losing this many engines, for a request that nobody vouches for."""


_ANYWHERE = Route()


class FailoverClient:
    """A client of all engines in service, which moves a generation when its engine is lost."""

    def __init__(self, owner: str = "") -> None:
        self._owner = owner
        self._clients: dict[str, EngineClient] = {}

    def connect(self, links: Mapping[str, EngineLink]) -> None:
        """Makes these the engines. One that returns to service must do so under a new name."""
        for name in self._clients.keys() - links.keys():
            self._clients.pop(name).close()
        self._clients |= {name: EngineClient(links[name], self._owner) for name in links.keys() - self._clients.keys()}

    async def generate(
        self,
        context: list[int],
        sampling: Sampling,
        seed: int,
        route: Route = _ANYWHERE,
        routes_from: int = 0,
        on_tokens: OnTokens | None = None,
    ) -> Output:
        """While there is no engine it waits, under the deadline of the episode or the grader that called."""
        output = Output("")
        request = Request("", context, sampling, seed, 0, route.min_version, route.cohort, routes_from)
        failed, lost = set[str](), set[str]()
        while True:
            name = route.engine
            if name in failed or name not in self._clients:
                if not (others := self._clients.keys() - failed):
                    await asyncio.sleep(_RETRY_S)
                    failed.clear()
                    continue
                name = max(others, key=lambda other: derive_seed(other, route.group or seed))
            try:
                return await self._clients[name].extend(output, request, on_tokens)
            except EngineLost as error:
                log.info("A generation leaves %s after %d tokens: %s", name, len(output.ids), error)
                failed.add(name)
                lost.add(name)
                if len(lost) == route.max_losses:
                    raise
            if done := len(output.ids):
                request = dataclasses.replace(
                    request,
                    context=context + output.ids,
                    sampling=dataclasses.replace(sampling, max_new_tokens=sampling.max_new_tokens - done),
                    seed=derive_seed(seed, done),  # The same one would draw the first tokens' random numbers again.
                    sampled=done,
                    # The tokens so far keep the experts that they were sampled with.
                    routes_from=max(routes_from, len(context) + done - 1),
                )
