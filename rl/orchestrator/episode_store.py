"""The driver's side of the episodes in the object store: keeping them safe, and having the writer put them in files."""

import asyncio
import itertools
import os
import secrets
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from rl.config.episodes import EpisodesConfig
from rl.core.concurrency import first
from rl.core.errors import FULL_DISK, DiskFull, RunError
from rl.core.groups import Reference, RolloutGroup, TokenSpan
from rl.core.types import Draw
from rl.data.tasks import TaskSet
from rl.orchestrator.placement import ActorSpec
from rl.orchestrator.runtime.actor import START_TIMEOUT_S, Actor, ActorLost
from rl.orchestrator.supervisor import Supervisor
from rl.runs.storage.files import to_json
from rl.runs.storage.records import score_from_json, score_to_json, stored_data
from rl.runs.storage.writer import GroupLines

T = TypeVar("T")
Row = dict[str, Any]

PENDING_FILE = "groups.bin"
_WRITER = ActorSpec("writer", 0, {}, 0)
_CALL_S = 1800
_CALL_BYTES = 1 << 26  # A call's arguments must all be in the writer's memory at once.
_TRIES = 3
_HINT_TOKENS, _HINT_RATIO = 100_000, 4


class EpisodeStore:
    """The driver owns every stored group, so the death of a worker loses none. Its own node holds them, for the same
    reason: a run cannot outlive that node anyway.
    """

    def __init__(
        self, supervisor: Supervisor, config: EpisodesConfig, scratch: Path, say: Callable[[str], None]
    ) -> None:
        """`scratch` is for files that are not whole yet, on the file system of the run's folder."""
        self._supervisor, self._config, self._scratch, self._say = supervisor, config, scratch, say
        self.on_new_writer: Callable[[], None] = lambda: None
        self._writer: Actor | None = None
        self._is_up = asyncio.Event()
        self._kept: asyncio.Task[None] | None = None
        self._has_hinted = False

    @property
    def writer(self) -> Actor | None:
        """None while it is starting."""
        return self._writer

    async def start(self) -> None:
        await self._ready_writer()

    async def _ready_writer(self) -> Actor:
        """Unlike other waits, it outlasts a failure elsewhere, after which the run still saves a checkpoint."""
        self._kept = self._kept or self._supervisor.keep(_WRITER, self._start_writer, self._serve)
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                while not self._writer:
                    if self._kept.done():
                        self._supervisor.background.raise_failure()
                        raise RunError(f"{_WRITER.name} has ended.\nSee logs/{_WRITER.name}.log in the run's folder.")
                    await first(self._is_up.wait(), asyncio.wait([self._kept]))
        except TimeoutError as error:
            raise RunError(
                f"{_WRITER.name}, which writes the episodes, did not start on the driver's node within "
                f"{START_TIMEOUT_S:g} s.\nSee logs/{_WRITER.name}.log in the run's folder."
            ) from error
        return self._writer

    async def _start_writer(self, actor: Actor) -> None:
        await actor.call("start", timeout_s=START_TIMEOUT_S)

    async def _serve(self, actor: Actor) -> None:
        self._writer = actor
        self._is_up.set()
        self.on_new_writer()
        try:
            await asyncio.Future()
        finally:
            self._forget(actor)

    def _forget(self, actor: Actor) -> None:
        if self._writer is actor:
            self._writer = None
            self._is_up.clear()

    async def _with_writer(self, work: Callable[[Actor], Awaitable[T]]) -> T:
        """If the writer is lost, the work is done again from its start."""
        tries = 0
        while True:
            tries += 1
            writer = await self._ready_writer()
            try:
                return await work(writer)
            except ActorLost as error:
                self._forget(writer)
                self._supervisor.condemn(writer, error)
                if tries == _TRIES:
                    raise
            except RunError as error:
                if any(os.strerror(code) in str(error) for code in FULL_DISK):
                    raise DiskFull(error) from error
                raise

    async def call(self, method: str, *arguments: Any) -> Any:
        """For a method of the writer's that may be repeated."""
        return await self._with_writer(lambda writer: writer.call(method, *arguments, timeout_s=_CALL_S))

    async def call_storing(self, method: str, *arguments: Any) -> tuple[Any, Any]:
        return await self._with_writer(lambda writer: writer.call_storing(method, *arguments, timeout_s=_CALL_S))

    async def secure(self, episodes: Reference) -> Reference:
        """For episodes that a worker has just stored. Raises `ObjectLost` if their node goes before they are copied."""
        if self._supervisor.runtime.is_safe(episodes.handle):
            return episodes
        handle, _ = await self.call_storing("keep", episodes.handle)
        return Reference(handle, episodes.size)

    async def fetch(self, episodes: Reference) -> bytes:
        """Brings a group into this process, as `pack` made it."""
        packed, _ = await self.call("keep", episodes.handle)
        return packed

    def _new_path(self) -> Path:
        self._scratch.mkdir(exist_ok=True)
        return self._scratch / secrets.token_hex(8)

    async def set_aside(self, group: RolloutGroup) -> None:
        """Moves a dropped group to disk. Only its step's file needs it, and refilling may drop many batches first."""
        path = self._new_path()
        aside = Reference(path, group.episodes.size)
        weakref.finalize(aside, path.unlink, missing_ok=True)
        await self.call("set_aside", path, group.episodes.handle)
        group.episodes = aside

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A name for a file that the block is to fill and then move. Otherwise it is removed."""
        path = self._new_path()
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    async def write(self, path: Path, groups: list[RolloutGroup], rows: list[Row]) -> None:
        """Writes a file of episodes. `rows` are what `episode_record` made of the groups' summaries, in order."""
        heads = ({key: value for key, value in row.items() if key != "summary"} for row in rows)
        lines = [
            GroupLines(to_json(stored_data(group.task)), list(itertools.islice(heads, len(group.rollouts))))
            for group in groups
        ]
        compact = self._config.format == "compact"

        async def add_all(writer: Actor) -> list[tuple[int, int]]:
            path.write_bytes(b"")
            return [
                await writer.call("add_lines", path, compact, lines[part], *_handles(groups[part]), timeout_s=_CALL_S)
                for part in _parts(groups)
            ]

        counts = await self._with_writer(add_all)
        whole, distinct = (sum(column) for column in zip(*counts, strict=True))
        if not (compact or self._has_hinted) and whole > max(_HINT_TOKENS, _HINT_RATIO * distinct):
            self._has_hinted = True
            self._say(
                f"{1 - distinct / whole:.0%} of the tokens in this run's episode files repeat an earlier call's. "
                "With episodes.format=compact, each is stored once."
            )

    async def save(self, groups: list[RolloutGroup], folder: Path) -> list[Row]:
        """Writes their episodes into a checkpoint's folder. Returns the rest, as JSON for its state."""
        if not groups:
            return []
        with self.staging() as path:

            async def add_all(writer: Actor) -> list[tuple[int, int]]:
                path.write_bytes(b"")
                places = []
                for part in _parts(groups):
                    places += await writer.call("add_pending", path, *_handles(groups[part]), timeout_s=_CALL_S)
                return places

            places = await self._with_writer(add_all)
            path.replace(folder / PENDING_FILE)
        return [
            {
                "draw": group.draw,
                "dropped": group.dropped,
                "place": place,
                "scores": [
                    {name: score_to_json(s) for name, s in rollout.scores.items()} for rollout in group.rollouts
                ],
                "spans": [rollout.spans for rollout in group.rollouts],
            }
            for group, place in zip(groups, places, strict=True)
        ]

    async def load(self, saved: list[Row], folder: Path, tasks: Mapping[str, TaskSet]) -> list[RolloutGroup]:
        """The inverse of `save`."""
        return [await self._load_group(row, folder / PENDING_FILE, tasks) for row in saved]

    async def _load_group(self, saved: Row, path: Path, tasks: Mapping[str, TaskSet]) -> RolloutGroup:
        draw = Draw(*saved["draw"])
        task = tasks[draw.env][draw.task]
        handle, (size, rollouts) = await self.call_storing("read_pending", path, *saved["place"])
        for rollout, scores, spans in zip(rollouts, saved["scores"], saved["spans"], strict=True):
            rollout.place = task.place
            rollout.scores = {name: score_from_json(score) for name, score in scores.items()}
            rollout.spans = {name: [TokenSpan(*span) for span in own] for name, own in spans.items()}
        group = RolloutGroup(draw, task, Reference(handle, size), rollouts, saved["dropped"])
        if group.dropped:
            await self.set_aside(group)
        return group


def _handles(groups: list[RolloutGroup]) -> list[Any]:
    return [group.episodes.handle for group in groups]


def _parts(groups: list[RolloutGroup]) -> Iterator[slice]:
    """The groups of each call to the writer."""
    start = size = 0
    for index, group in enumerate(groups):
        if size > _CALL_BYTES:
            yield slice(start, index)
            start, size = index, 0
        size += group.episodes.size
    yield slice(start, len(groups))
