"""The actors: thin shells around plain classes, the same under every runtime.

Each imports its class only after its process has been set up, since torch and vLLM read their variables on import.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import os
import resource
import sys
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from rl.core.concurrency import in_thread
from rl.core.groups import pack_and_summarise, unpack
from rl.core.heap import settle_heap
from rl.orchestrator.journal_sender import JournalFile, JournalSender
from rl.orchestrator.runtime.actor import Actor, EngineHandle, JournalFault, Setup

if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine
    from pathlib import Path

    from rl.config.chat import ChatConfig
    from rl.config.env import EnvConfig
    from rl.config.grader import GraderConfig
    from rl.config.recipe import FrozenConfig
    from rl.core.groups import Summarised
    from rl.core.stored_sequences import StoredSequence
    from rl.core.types import Rollout, Score, Task
    from rl.engine.failover import Route
    from rl.engine.protocol import EngineSpec, Output, Request, UpdateReport
    from rl.learner.share import Derive, Figures
    from rl.learner.step import Outputs
    from rl.models.files import ModelFiles
    from rl.rollout.journal import CarriedOver, Found, Header
    from rl.rollout.policy import Generate
    from rl.rollout.runner import GroupRequest
    from rl.rollout.spans import Spans
    from rl.runs.storage.writer import GroupLines, Packed
    from rl.weights.manifest import WeightManifest

T = TypeVar("T")


class BaseActor:
    """What the supervisor asks of every actor."""

    WAITING_METHODS: ClassVar[tuple[str, ...]] = ()
    """Those that block until a thread of its own has done something. The local runtime calls them off its loop."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._host = setup.prepare_process()

    def close(self) -> None:
        """Ends its threads, where no process ends with it."""

    def place(self) -> dict[str, Any]:
        return {"pid": os.getpid(), "host": self._host}

    def check(self, stuck_s: float) -> dict[str, float]:
        """Answering is the sign of life."""
        return {}

    def peak_memory(self) -> dict[str, float]:
        torch = sys.modules.get("torch")
        gpu = {"GPU": torch.cuda.max_memory_reserved()} if torch and torch.cuda.is_initialized() else {}
        return {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, **gpu}


class EngineActor(BaseActor):
    """Samples, and takes in new weights."""

    WAITING_METHODS = ("collect", "score", "update", "set_asleep")

    def close(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()

    def import_libraries(self, spec: EngineSpec) -> None:
        """The slow part of a start, which needs no device."""
        if spec.backend == "vllm":
            from rl.engine.vllm_backend import import_vllm

            import_vllm(spec)

    def start(self, spec: EngineSpec) -> str:
        from rl.engine.engine import Engine

        self._engine = Engine(spec, self._setup.secret, self._host)
        settle_heap()
        return self._engine.relay_address()

    def check(self, stuck_s: float) -> dict[str, float]:
        return self._engine.check(stuck_s)

    def score(self, ids: list[int]) -> list[float]:
        return self._engine.score(ids)

    def forget(self, clients: str) -> None:
        self._engine.forget(clients)

    def abandon(self, version: int) -> None:
        self._engine.abandon(version)

    def submit(self, client: str, requests: list[Request]) -> None:
        self._engine.submit(client, requests)

    def collect(self, client: str, wait_s: float) -> list[Output]:
        return self._engine.collect(client, wait_s)

    def cancel(self, requests: list[str]) -> None:
        self._engine.cancel(requests)

    def update(self, manifest: WeightManifest, *how: Any) -> UpdateReport:
        return self._engine.update(manifest, *how)

    def set_asleep(self, asleep: bool) -> None:
        self._engine.set_asleep(asleep)


class LearnerActor(BaseActor):
    """One rank of the learner."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        from rl.learner.rank import LearnerRank

        self._rank = LearnerRank(self._host, setup.secret, setup.has_spare_memory)

    def close(self) -> None:
        self._rank.close()

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._rank, method)(*arguments)

    def call_on_share(
        self, method: str, arguments: tuple[Any, ...], sequences: list[StoredSequence], keys: list[int], *values: Any
    ) -> Any:
        """`values` are what the sequences refer to, by `keys`. The runtime fetches only whole arguments."""
        from rl.learner.share import load_share

        return self.call(method, load_share(sequences, dict(zip(keys, values, strict=True))), *arguments)

    def derive_fields(
        self,
        derives: list[Derive],
        temperature: float,
        reference: bool,
        sequences: list[StoredSequence],
        keys: list[int],
        *values: Any,
    ) -> tuple[Outputs, list[Figures]]:
        from rl.learner.share import derive_fields, load_share

        share = load_share(sequences, dict(zip(keys, values, strict=True)))
        return derive_fields(share, self.call("score", share, temperature, reference), derives)


class _Worker(BaseActor):
    """Runs a user's plugins, which may call frozen models."""

    def _declare(self, models: dict[str, FrozenConfig], owner: str) -> None:
        """`owner` begins the names under which engines know this worker."""
        from rl.engine.failover import FailoverClient
        from rl.rollout.frozen import declare

        self._policy = FailoverClient(owner)
        self._frozen = {name: FailoverClient(owner) for name, config in models.items() if not config.url}
        declare(models, {name: lambda client=client: client.generate for name, client in self._frozen.items()})

    async def connect(
        self, engines: dict[str, Actor], frozen: dict[str, dict[str, Actor]], writer: Actor | None
    ) -> None:
        self._writer = writer
        self._policy.connect({name: EngineHandle(actor) for name, actor in engines.items()})
        for model, actors in frozen.items():
            self._frozen[model].connect({name: EngineHandle(actor) for name, actor in actors.items()})


class EnvActor(_Worker):
    """Plays groups of episodes."""

    async def start(
        self,
        frozen: dict[str, FrozenConfig],
        owner: str,
        envs: dict[str, EnvConfig],
        model: ModelFiles,
        chat: ChatConfig,
        max_seq_len: int,
    ) -> None:
        from rl.models.rendering import Renderer
        from rl.rollout.runner import EnvRunner

        self._declare(frozen, owner)
        self._runner, self._max_seq_len = EnvRunner(envs), max_seq_len
        self._renderer = Renderer(model, chat)
        self._playing: set[asyncio.Future[list[Rollout]]] = set()
        settle_heap()

    def close(self) -> None:
        for group in getattr(self, "_playing", ()):
            group.cancel()

    async def run_group(
        self, request: GroupRequest, route: Route, is_trained: bool, file: JournalFile | None = None, calls: bytes = b""
    ) -> Summarised:
        """With a `file`, calls are journalled there. `calls` are what it holds so far."""
        from rl.rollout.runner import recording

        if self._runner.asks_once(request):
            route = dataclasses.replace(route, cohort=request.seed)
        routes_from = 0 if is_trained else self._max_seq_len  # Only the learner needs the routes of a mixture.
        generate = functools.partial(self._policy.generate, route=route, routes_from=routes_from)
        if file:
            return await self._run_journalled(request, generate, file, calls)
        policies = recording(self._renderer, self._max_seq_len, generate, request)
        return await self._unless_abandoned(self._runner.run_group(request, policies))

    async def _run_journalled(
        self, request: GroupRequest, generate: Generate, file: JournalFile, calls: bytes
    ) -> Summarised:
        from rl.rollout.replay import JournalledGroup
        from rl.rollout.runner import policy_for

        sender = JournalSender(file, lambda: self._writer)
        new_policy = functools.partial(policy_for, self._renderer, self._max_seq_len, request, {})
        group = JournalledGroup(self._runner, request, new_policy, generate, sender.record)
        packed, (size, summaries) = await self._unless_abandoned(group.play(calls))
        for episode, summary in enumerate(summaries):
            summary.replayed = group.replayed[episode]
            summary.replayed.fresh_start |= episode in file.discarded
            summary.replayed.fault = sender.fault
        return packed, (size, summaries)

    async def _unless_abandoned(self, play: Coroutine[Any, Any, list[Rollout]]) -> Summarised:
        self._playing.add(group := asyncio.ensure_future(play))
        await asyncio.wait([group])
        self._playing.remove(group)
        return pack_and_summarise([] if group.cancelled() else group.result())

    async def abandon(self) -> None:
        """Ends the groups being played, which nobody is waiting for any more."""
        for group in self._playing:
            group.cancel()


class GraderActor(_Worker):
    """Scores groups of episodes."""

    async def start(
        self,
        frozen: dict[str, FrozenConfig],
        owner: str,
        graders: dict[str, dict[str, GraderConfig]],
        processes: int,
        model: ModelFiles,
    ) -> None:
        from rl.rollout.grading.runner import GraderRunner
        from rl.rollout.spans import SpanLocator

        self._declare(frozen, owner)
        log = self._setup.log if self._setup.log.parent.is_dir() else None
        self._runner = GraderRunner(graders, processes, log, in_process=self._setup.in_callers_process)
        self._locator = SpanLocator(model)
        settle_heap()

    async def grade(
        self, env: str, task: Task, episodes: bytes, locates_spans: bool
    ) -> tuple[list[dict[str, Score]], list[Spans]]:
        """Each episode's scores, and if any has spans, the tokens that those cover."""
        rollouts = unpack(episodes, task)
        scores = await self._runner.grade(env, rollouts)
        if not (locates_spans and any(score.spans for named in scores for score in named.values())):
            return scores, []
        for rollout, named in zip(rollouts, scores, strict=True):
            rollout.scores = named
        return scores, await asyncio.to_thread(self._locator.locate, rollouts)


class WriterActor(BaseActor):
    """Moves episodes between the object store and the run's folder. It is on the driver's node, which sees that."""

    async def start(self) -> None:
        from rl.rollout import journal
        from rl.runs.storage import writer

        self._files, self._journal = writer, journal
        settle_heap()

    async def keep(self, episodes: bytes) -> tuple[bytes, None]:
        """What an actor returns is stored on its own node."""
        return episodes, None

    async def set_aside(self, path: Path, episodes: bytes) -> None:
        await asyncio.to_thread(path.write_bytes, episodes)

    async def add_lines(self, path: Path, compact: bool, lines: list[GroupLines], *groups: Packed) -> tuple[int, int]:
        return await in_thread(self._files.add_lines, path, compact, lines, groups)

    async def add_pending(self, path: Path, *groups: Packed) -> list[tuple[int, int]]:
        return await in_thread(self._files.add_pending, path, groups)

    async def read_pending(self, path: Path, start: int, size: int) -> Summarised:
        return await in_thread(self._files.read_pending, path, start, size)

    async def survey_journal(self, folder: Path) -> list[Found]:
        return await _on_journal(self._journal.survey, folder)

    async def carry_over_journal(
        self, earlier: Path | None, path: Path, header: Header, usable: set[int]
    ) -> tuple[bytes, CarriedOver]:
        return await _on_journal(self._journal.carry_over, earlier, path, header, usable)

    async def write_journal(self, path: Path, offset: int, lines: bytes) -> bool:
        return await _on_journal(self._journal.write_at, path, offset, lines)


async def _on_journal(work: Callable[..., T], *arguments: Any) -> T:
    try:
        return await asyncio.to_thread(work, *arguments)
    except OSError as error:
        raise JournalFault(str(error)) from error


CLASSES: dict[str, type[BaseActor]] = {
    "engine": EngineActor,
    "frozen": EngineActor,
    "server": EngineActor,
    "learner": LearnerActor,
    "env": EnvActor,
    "grader": GraderActor,
    "writer": WriterActor,
}
"""By role."""
