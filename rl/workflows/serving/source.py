"""A source of batches from live traffic. Each reply is to another request, so the batch is their baseline."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Awaitable, Callable, Mapping
from statistics import fmean
from typing import Any, TypeVar

from rl.config.serving import LIVE
from rl.core.concurrency import together
from rl.core.groups import RolloutGroup
from rl.core.types import Draw, Episode, Message, Rollout, Task
from rl.methods.common.batch_builder import BatchBuilder, RewardedRollout
from rl.orchestrator.ledger import ledger_line
from rl.rollout.grading.rewards import passes_gates
from rl.trainer.batches import Batch
from rl.trainer.trainer import Trainer
from rl.workflows.serving.gate import Gate
from rl.workflows.serving.store import Store, Stored

T = TypeVar("T")
log = logging.getLogger(__name__)

_POLL_S = 0.25
_TRIES, _RETRY_S = 30, 5
_WARN_EVERY_S = 60
_UNVOUCHED = (
    "Graders did not get its metadata, which only a chat key stood behind. "
    "Send the feedback key too, as X-Feedback-Key, or set serve.trust_metadata=true"
)


class LiveSource(BatchBuilder):
    """See `BatchSource`."""

    samples = False

    def __init__(self, trainer: Trainer, store: Store, gate: Gate) -> None:
        workers = trainer.actors.workers
        super().__init__(trainer.prepared, trainer.actors.learner, workers.store if workers else None)
        self._trainer, self._store, self._gate, self._config = trainer, store, gate, trainer.prepared.recipe.serve
        self._held_out = {_asked(task.messages) for tasks in trainer.prepared.held_out.values() for task in tasks}
        self._held: dict[str, tuple[int, RolloutGroup]] = {}
        """The next batch so far: each reply's version, and the reply with its graders' scores."""
        self._restored: int | None = None
        self._passed_over: dict[Draw, str] = {}
        self._stale = self._failed = 0
        self._warned = -float("inf")
        self._told_of_metadata = False

    def queues(self) -> dict[str, int]:
        return {}

    def state(self) -> dict[str, Any]:
        return self._gate.state()

    async def halt(self) -> None:
        """Replies stay open in the store until they are taken."""

    def restore(self, state: dict[str, Any] | None, step: int, passed_over: Mapping[Draw, str]) -> None:
        self._gate.restore(state, step)
        self._restored, self._passed_over = step, dict(passed_over)

    async def wait(self) -> None:
        await _patiently(self._fill)

    async def _fill(self) -> None:
        config, store = self._config, self._store
        if self._restored is not None:
            await self._reopen(self._restored)
            self._restored = None
        while True:
            await self._gate.align()
            fresh = self._gate.staleness()
            self._held = {name: held for name, held in self._held.items() if held[0] in fresh}
            self._stale += await store.keep_only(fresh)
            if len(self._held) == config.batch_size:
                return
            unrated_before = time.time() - config.feedback_wait_s if config.graders else None
            if replies := await store.due(fresh, config.batch_size - len(self._held), self._held, unrated_before):
                await together(map(self._hold, replies))
            else:
                self._trainer.display.status(f"Serving. {len(self._held)} of {config.batch_size} replies can train")
                self._trainer.exporter.progress()  # To have no traffic is no stall.
                await asyncio.sleep(_POLL_S)

    async def _reopen(self, step: int) -> None:
        if reopened := await self._store.undo(step, self._gate.latest_promoted):
            self._trainer.display.say(f"{reopened} replies had been taken after the checkpoint, and can train again.")
        for draw, reason in self._passed_over.items():
            await self._store.settle([draw.task], "left_out", reason=reason)

    async def _hold(self, reply: Stored) -> None:
        if _asked(reply.call.messages) in self._held_out:
            await self._store.settle([reply.id], "left_out", reason="it asks a held-out task of the gate")
            return
        task = Task(reply.id, reply.call.messages, {} if reply.unvouched else reply.metadata)
        group = RolloutGroup.of(Draw(LIVE, reply.id, 0), task, [Rollout(Episode(task, [reply.call]))])
        if self._config.graders and (workers := self._trainer.actors.workers):
            group = await workers.graded(group)
        (rollout,) = group.rollouts
        if not rollout.failure:
            if reply.unvouched and self._config.graders and not self._told_of_metadata:
                self._told_of_metadata = True  # A grader that makes do without it would score wrongly in silence.
                self._trainer.display.warn(f"The reply {reply.id} will train. {_UNVOUCHED}.")
            self._held[reply.id] = reply.version, group
            return
        reason = f"{rollout.failure}. {_UNVOUCHED}" if reply.unvouched else rollout.failure
        self._failed += len(await self._store.settle([reply.id], "left_out", reason=reason))
        if time.monotonic() > self._warned + _WARN_EVERY_S:
            self._warned = time.monotonic()
            self._trainer.display.warn(f"The reply {reply.id} is left out, because {reason!r}")

    async def take(self, step: int) -> Batch:
        """Replies are marked on disk with their step first, so that after a kill it is known which the weights hold."""
        held, self._held = self._held, {}
        behind = self._gate.staleness()
        fresh = [name for name in held if held[name][0] in behind]
        feedback = await _patiently(lambda: self._store.settle(fresh, "training", step + 1))
        group = [self._credited(held[name][1], reward, step) for name, reward in feedback.items()]
        for name, episode in zip(feedback, group, strict=True):
            episode.sequence.staleness = dict.fromkeys(episode.rollout.versions, behind[held[name][0]])
        batch = await self._batch([group] if group else [], step)
        self._gate.depth += 1
        if staleness := [behind[held[name][0]] for name in feedback]:
            batch.metrics |= {"staleness_max": max(staleness), "staleness_mean": fmean(staleness)}
        rated = [reward for reward in feedback.values() if reward is not None]
        batch.metrics |= {
            "feedback": fmean(rated) if rated else None,
            "stale_replies": self._stale,
            "failed_episodes": self._failed,
        }
        self._stale = self._failed = 0
        batch.ledger = [ledger_line(episode.draw, None) for episode in group]
        batch.on_trained = lambda _: self._finish(batch, step + 1)
        return batch

    def _finish(self, batch: Batch, step: int) -> None:
        dropped = batch.ledger[0]["reason"] if batch.ledger else None
        self._trainer.actors.supervisor.background.spawn(_patiently(lambda: self._store.finish(step, dropped)))

    def _credited(self, group: RolloutGroup, feedback: float | None, step: int) -> RewardedRollout:
        (rollout,) = group.rollouts
        counted = (feedback or 0.0) if passes_gates(rollout, self._config.graders) else min(0.0, feedback or 0.0)
        return RewardedRollout.of(group, 0, counted + self._reward(LIVE, rollout, step))


async def _patiently(work: Callable[[], Awaitable[T]]) -> T:
    """Someone else may hold the store's lock for a while, as to erase a user's replies."""
    for _ in range(_TRIES - 1):
        try:
            return await work()
        except sqlite3.OperationalError:
            log.exception("The store failed, and is tried again")
            await asyncio.sleep(_RETRY_S)
    return await work()


def _asked(messages: list[Message]) -> tuple[str, ...]:
    return tuple(" ".join(str(m["content"]).casefold().split()) for m in messages if m["role"] != "system")
