"""Playing an episode so that it can be resumed: answering its calls from the journal, and journalling new ones."""

import asyncio
import dataclasses
import logging
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import xxhash

from rl.core.concurrency import cancel
from rl.core.errors import InfrastructureError
from rl.core.groups import Replayed
from rl.core.types import Rollout, derive_seed
from rl.engine.protocol import Output, Sampling
from rl.rollout.journal import JournalledCall, calls_by_episode, fresh_start_line
from rl.rollout.policy import Generate
from rl.rollout.runner import EnvRunner, GroupRequest, Recording

log = logging.getLogger(__name__)

Record = Callable[[bytes], Awaitable[None]]
"""Adds a line to the group's journal, and returns once it is there."""


class JournalledGroup:
    """Plays one group. `new_policy` takes an episode's number and the function that is to sample for it."""

    def __init__(
        self,
        runner: EnvRunner,
        request: GroupRequest,
        new_policy: Callable[[int, Generate], Recording],
        generate: Generate,
        record: Record,
    ) -> None:
        self.replayed = [Replayed() for _ in range(request.episodes)]
        self._runner, self._request, self._new_policy = runner, request, new_policy
        self._generate, self._record = generate, record

    async def play(self, journal: bytes) -> list[Rollout]:
        """`journal` is the group's file so far."""
        earlier = await asyncio.to_thread(calls_by_episode, journal)
        episodes = (self._episode(number, earlier.get(number, [])) for number in range(self._request.episodes))
        return await self._runner.gather(self._request, episodes)

    async def _episode(self, number: int, earlier: list[JournalledCall]) -> Rollout:
        def play(generate: Generate) -> Awaitable[Rollout]:
            return self._runner.run_episode(self._request, self._new_policy(number, generate))

        replay = _Replay(self._generate, self._record, number, earlier)
        rollout = await replay.run(play)
        if rollout:
            self.replayed[number] = replay.replayed
            return rollout
        log.info(
            "%s: an episode differs from its journal after %d of %d calls, so it starts afresh",
            *(self._request.task.place, replay.replayed.calls, len(earlier)),
        )
        self.replayed[number].fresh_start = True
        await self._record(fresh_start_line(number))
        return await play(_Replay(self._generate, self._record, number, []).generate)


class _Replay:
    """One try at an episode. Calls are matched by what they ask, since concurrent ones may come in another order."""

    def __init__(self, generate: Generate, record: Record, episode: int, earlier: list[JournalledCall]) -> None:
        self.replayed = Replayed()
        self._generate, self._record, self._episode = generate, record, episode
        self._unused = {call.key: call for call in earlier}
        self._used_seeds = {call.seed for call in earlier}
        self._was_concurrent = any(call.overlapped for call in earlier)
        self._asked: Counter[str] = Counter()
        self._begun = self._in_flight = 0
        self._has_diverged = False
        self._playing: asyncio.Future[Rollout] | None = None

    async def run(self, play: Callable[[Generate], Awaitable[Rollout]]) -> Rollout | None:
        """None unless the environment made every journalled call again."""
        if not self._unused:
            return await play(self.generate)
        self._playing = playing = asyncio.ensure_future(play(self.generate))
        try:
            await asyncio.wait([playing])
        finally:
            await cancel([playing])
        if not self._has_diverged:
            rollout = playing.result()
            if not self._unused:
                return rollout
        self._has_diverged = True
        return None

    async def generate(self, context: list[int], sampling: Sampling, seed: int, **options: Any) -> Output:
        key = self._key(context, sampling, options.get("routes_from", 0))
        # Beside other calls, one that is missing may just have been in flight. Then only the episode's end can tell.
        differs = self._unused and key not in self._unused and not self._was_concurrent
        if differs or self._has_diverged:
            await self._give_up()
        if key in self._unused:
            return await self._answer(self._unused.pop(key))
        while seed in self._used_seeds:  # Seeds go by the order of the calls, which may have changed.
            seed = derive_seed(seed)

        self._begun += 1
        begun, had_company = self._begun, self._in_flight > 0
        self._in_flight += 1
        try:
            output = await self._generate(context, sampling, seed, **options)
            overlapped = had_company or self._begun > begun
            if not self._has_diverged:  # A task that outlives this try must not write into the next one's journal.
                await self._record(JournalledCall.of(self._episode, key, seed, overlapped, output).to_line())
        finally:
            self._in_flight -= 1
        return output

    def _key(self, context: list[int], sampling: Sampling, routes_from: int) -> str:
        digest = xxhash.xxh3_128(array("i", context).tobytes())
        digest.update(ascii((dataclasses.astuple(sampling), routes_from)).encode())
        asked = digest.hexdigest()
        self._asked[asked] += 1
        return f"{asked}-{self._asked[asked]}"

    async def _answer(self, call: JournalledCall) -> Output:
        output = call.to_output()
        self.replayed.calls += 1
        self.replayed.tokens += len(output.ids)
        await asyncio.sleep(0)  # As a real call would, it lets those beside it begin.
        return output

    async def _give_up(self) -> None:
        """An environment could catch an exception and play on, so its episode is cancelled."""
        if not self._has_diverged and self._playing:
            self._playing.cancel()
        self._has_diverged = True
        await asyncio.sleep(0)  # The cancellation arrives here, unless the caller is a task apart from the episode.
        raise InfrastructureError("this episode differs from its journal, and is starting afresh")
