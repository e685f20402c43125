"""The one training loop. It takes a source of batches; engines and evaluation are optional."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from rl.config.algorithm import CriticConfig
from rl.config.recipe import CheckpointConfig
from rl.config.resilience import GuardConfig
from rl.config.section import Schedule
from rl.core.concurrency import cancel, first, in_thread
from rl.core.errors import DiskFull, RunError, UserError
from rl.core.types import derive_seed
from rl.orchestrator.background import BackgroundTasks
from rl.orchestrator.call_journal import CallJournal, remove_journal
from rl.orchestrator.engine_pool import EnginePool
from rl.orchestrator.learner_pool import LearnerLost, LearnerPool
from rl.orchestrator.supervisor import Supervisor
from rl.runs.folder import RunFolder, Versions
from rl.runs.monitoring.callback import Callback
from rl.runs.monitoring.display import Display
from rl.runs.storage.checkpoints import Checkpoint
from rl.trainer.batches import BatchSource, SavesFiles, learner_metrics
from rl.trainer.episode_files import EpisodeFiles
from rl.trainer.evaluation import Evaluation
from rl.trainer.event_log import EventLog
from rl.trainer.guards import Damaged, Guards
from rl.trainer.own_callbacks import OwnCallbacks
from rl.weights.probe import Probe

T = TypeVar("T")
Evaluator = Callable[[int], Awaitable[Evaluation]]


class Stopped(Exception):
    """A signal asked the run to stop."""


async def unless_stopped(work: Awaitable[T], stop: asyncio.Event) -> T:
    """The result of `work`, which is cancelled if `stop` comes first."""

    async def stopped() -> NoReturn:
        await stop.wait()
        raise Stopped

    result = await first(work, stopped())
    if stop.is_set():
        raise Stopped
    return result


@asynccontextmanager
async def learners_turn(learner: LearnerPool, engines: EnginePool | None) -> AsyncIterator[None]:
    """Where engines and learner take turns on a GPU, the engines sleep for the duration."""
    if not (engines and engines.take_turns):
        yield
        return
    await engines.set_asleep(True)
    yield
    await learner.release_memory()
    await engines.set_asleep(False)


class _Unsent(NamedTuple):
    """About a version that the engines are to get once an evaluation has ended."""

    has_changed: bool = False
    needs_probe: bool = False


@dataclass(frozen=True)
class LoopConfig:
    """The parts of a recipe that the loop reads."""

    steps: int
    seed: int
    lr: Schedule
    eval_every: int
    eval_at_start: bool
    checkpoint: CheckpointConfig
    guard: GuardConfig
    critic: CriticConfig | None
    has_learner: bool


@dataclass
class Loop:
    """Each step takes a batch, updates the learner, sends the weights to the engines, and records what happened."""

    config: LoopConfig
    run: RunFolder
    versions: Versions
    source: BatchSource
    learner: LearnerPool
    engines: EnginePool | None
    evaluators: list[Evaluator]
    display: Display
    callbacks: list[Callback]
    stop: asyncio.Event
    supervisor: Supervisor
    event_log: EventLog
    guards: Guards
    probe: Probe | None
    episode_files: EpisodeFiles
    own_callbacks: OwnCallbacks
    journal: CallJournal | None
    step: int = 0
    on_evaluated: Callable[[list[Evaluation]], Awaitable[None]] | None = None
    evaluates_aside: bool = False
    """Whether training goes on during an evaluation, which it can if only the engines take part in that."""

    def __post_init__(self) -> None:
        self._timeline = self.supervisor.timeline
        self._saved = 0
        self._last_step = self.config.steps
        self._earlier_s: float | None = None
        self._between_steps = True
        self._tasks = BackgroundTasks()
        self._saving: asyncio.Task[None] | None = None
        self._evaluation: asyncio.Task[None] | None = None
        self._evaluated_step = 0
        self._has_batch = asyncio.Event()
        self._unsent: _Unsent | None = None

    async def wait(self, work: Awaitable[T]) -> T:
        """`work` is cancelled by a signal, or by a failure that ends the run."""
        failures = self.supervisor.background.failure, self._tasks.failure
        return await unless_stopped(first(work, *(failure() for failure in failures)), self.stop)

    async def start(self, checkpoint: Checkpoint | None) -> None:
        """Starts the learner, or starts it again, and puts everything where the checkpoint has it."""
        self.display.status("Starting the learner")
        warnings = await self.learner.start(self.run.address())
        if self.probe and self.probe.untrained is None:
            self.probe.untrained = await self.learner.probe(self.probe.ids)
        state: dict[str, Any] = {"source": None, "elapsed_s": 0.0}
        if checkpoint:
            state = await in_thread(checkpoint.state, hurry=self.run.hurry)
            await self.learner.load(checkpoint.learner)
            if isinstance(self.source, SavesFiles):
                state["source"] = await self.source.load(state["source"], checkpoint.path)
        await self.learner.release_memory()
        self._reach(checkpoint.step if checkpoint else 0)
        self._saved, self._between_steps = self.step, True
        if self.journal:
            await self.journal.recover(self.step, state.get("journal"), has_checkpoint=checkpoint is not None)
        else:  # An earlier start may have had one.
            await in_thread(remove_journal, self.run.journal)
        self.source.restore(state["source"], self.step, self.event_log.passed_over)
        await in_thread(self.guards.restore, self.run, state.get("guards"))
        evaluations = self.run.rows("evals")
        for callback in self.callbacks:
            callback.restore(self.step, evaluations)
        self._last_step = self.config.steps
        if "stopped_at" in self.run.info():
            self.run.update_info(stopped_at=None)
        await self.own_callbacks.tell("restore", self.step, evaluations)
        if self._earlier_s is None:
            self._earlier_s = state["elapsed_s"]
            for warning in warnings:
                self.display.warn(warning)

    async def train(self) -> None:
        """Trains to the last step. If it must end sooner, it saves what it can first."""
        try:
            await self._train()
        except (Stopped, RunError, UserError) as error:
            if not isinstance(error, LearnerLost | DiskFull):
                await self._wind_up(isinstance(error, Stopped))
            raise
        except Damaged:
            await self._finish_saving()  # The rollback may want it.
            raise
        finally:
            await cancel(filter(None, (self._saving, self._evaluation)))
            self._tasks, self._saving, self._evaluation, self._unsent = BackgroundTasks(), None, None, None

    async def _train(self) -> None:
        await self._publish(has_changed=self.step > 0)
        if (self.step or self.config.eval_at_start) and not self._was_evaluated():
            await self._evaluate_if_due()
        while self.step < self.config.steps and not self.own_callbacks.stop_reason:
            await self._step()
            await self._evaluate_if_due()
            if self._is_due(self.config.checkpoint.every):
                await self._begin_saving()
        if self.step < self.config.steps:
            await self._finish_early()
        await self._finish_saving()
        if self.journal:
            await self.journal.close()
        if self.config.has_learner:
            await self._export(self.run.model)
        if self._evaluation:
            await self.wait(self._evaluation_ended())
        self._write_timeline()

    def _was_evaluated(self) -> bool:
        return any(row["step"] == self.step for row in self.run.rows("evals"))

    async def _finish_early(self) -> None:
        """Makes this step the last, as a callback asked."""
        self.event_log("stop", str(self.own_callbacks.stop_reason))
        self._last_step = self.step
        self.run.update_info(stopped_at=self.step)
        self._has_batch.set()
        await self.wait(self._evaluation_ended())
        if self.evaluators and not self._was_evaluated():
            if not self.source.samples:  # The engines have only the versions that were due.
                await self._publish(has_changed=self.step > 0)
            await self._send_weights()
            await self._evaluate_if_due()
        await self._begin_saving()

    async def _wind_up(self, was_stopped: bool) -> None:
        """A resumed run evaluates its checkpoint's step, but cannot go back to an earlier one."""
        evaluation, step = self._evaluation, self._evaluated_step
        is_owed = evaluation and step < self.step and not (evaluation.done() and not evaluation.exception())
        if evaluation and not (is_owed and was_stopped):
            await cancel([evaluation])
        # Repeating a few steps costs less than losing the evaluation.
        goes_back = is_owed and not was_stopped and self._saved == step
        try:
            await (self.save() if self._between_steps and not goes_back else self._finish_saving())
        except RunError as error:
            self.display.warn(f"Step {self.step} could not be saved: {error}")
        if evaluation and is_owed and was_stopped:
            self.display.say(f"Finishing the evaluation of step {step}. Another Ctrl-C goes without it.", "yellow")
            await evaluation
        elif is_owed and not goes_back:
            self.display.warn(f"The evaluation of step {step} did not finish, and that version is not kept.")

    def _reach(self, step: int) -> None:
        self.step = self.event_log.step = step
        if not self.config.has_learner:  # The one version is never stale.
            self.versions[0] = step
        self.supervisor.furthest_step = max(self.supervisor.furthest_step, step)

    def _is_due(self, every: int) -> bool:
        return self.step in (0, self._last_step) or (every > 0 and self.step % every == 0)

    @property
    def _elapsed_s(self) -> float:
        return (self._earlier_s or 0.0) + time.monotonic() - self.display.began

    async def _step(self) -> None:
        began = time.monotonic()
        self.display.status(f"Sampling for step {self.step + 1}")
        self._tasks.raise_failure()
        if self._unsent:
            await self.wait(first(self.source.wait(), self._evaluation_ended()))
            await self._send_weights()
        await self.wait(self.source.wait())
        self._has_batch.set()
        waited = time.monotonic()
        self.display.status(f"Training step {self.step + 1}")
        rates = self._rates()
        async with AsyncExitStack() as writing:
            async with learners_turn(self.learner, self.engines):
                self._between_steps = False
                torch.default_generator.manual_seed(derive_seed(self.config.seed, self.step))  # For plugins that draw.
                batch = await self.source.take(self.step)
                recording = await writing.enter_async_context(self.episode_files.beside_training(self.step + 1, batch))
                updates = [update for update in batch.updates if update]
                if updates:
                    await self.guards.compare_devices(self.step, self.learner, updates[0])
                results = [await self.learner.update(update, batch.objective, rates, recording) for update in updates]
            trained = time.monotonic()
            self._timeline.add("training", f"step {self.step + 1}", waited, trained)
            results = [result for result in results if math.isfinite(result["grad_norm"])]
            if updates and not results:
                batch.drop("the gradient was not finite")
            self._reach(self.step + 1)
            row = {"step": self.step, "elapsed_s": self._elapsed_s, **batch.metrics, **learner_metrics(results)}
            self.guards.require_sound(row, batch.ledger)
            if batch.on_trained:
                batch.on_trained(row)
            with self._timeline.span("publishing", f"step {self.step}"):
                version = await self._publish(has_changed=bool(results and rates.get("policy")))
        self.run.append("ledger", [{"step": self.step, **line} for line in batch.ledger])
        reports = self.engines.take_reports() if self.engines else []
        row |= {
            "elapsed_s": self._elapsed_s,
            "skipped_updates": len(updates) - len(results),
            "engines": len(self.engines.in_service) if self.engines else 0,
            "lr": rates.get("policy", 0.0),
            "version": version,
            "step_s": time.monotonic() - began,
            "wait_s": waited - began,
            "train_s": trained - waited,
            "weight_bytes": sum(report.bytes for report in reports),
            "weight_pause_s": sum(report.pause_s for report in reports),
        }
        if "engine_idle_s" in row:  # They also idle during the start and a save, which are part of no step.
            row["engine_idle_s"] = min(row["engine_idle_s"], row["step_s"])
        self.run.append("metrics", [row])
        self._between_steps = True
        self._write_timeline()
        for callback in self.callbacks:
            callback.step(row)
        self.display.step(row, self.config.steps, self.config.has_learner)
        self.guards.step(row, batch.episodes)
        self.guards.skipped(self.step, len(updates), row["skipped_updates"])
        await self.wait(self.own_callbacks.tell("step", row))

    def _write_timeline(self) -> None:
        self.run.append("timeline", [{"step": self.step, "spans": self._timeline.take(self._elapsed_s)}])

    def _rates(self) -> dict[str, float]:
        policy, critic, steps = self.config.lr, self.config.critic, self.config.steps
        start = critic.warmup if critic else 0
        # Until the critic is warm the policy has no rate, so that its optimizer state stays as new.
        rates = {"policy": policy.at(self.step - start, steps - start)} if self.step >= start else {}
        return rates | ({"critic": (critic.lr or policy).at(self.step, steps)} if critic else {})

    async def _publish(self, has_changed: bool, is_wanted: bool = False) -> int:
        if self.engines and not self.config.has_learner:
            if self.journal:
                await self.journal.add_version(0)
            self.engines.serve_as_loaded()
            return 0
        # In a bucket, it may have to wait for an upload.
        self._version = version = await in_thread(self.versions.new, self.step, hurry=self.run.hurry)
        if self.journal:
            await self.journal.add_version(version)
        if self.engines and (is_wanted or self.source.samples or self._is_due(self.config.eval_every)):
            earlier = self._unsent or _Unsent()
            checks = self._is_due(self.config.guard.weights_every) or (has_changed and self.engines.unverified)
            self._unsent = _Unsent(earlier.has_changed or has_changed, earlier.needs_probe or checks)
            await self._send_weights()
        return version

    async def _send_weights(self) -> None:
        """Not during an evaluation, whose episodes must all be of one version.

        Even a snapshot must wait, because an engine that restarts needs the ranks to still have that version.
        """
        if not (self.engines and self._unsent) or self._is_evaluating:
            return
        (has_changed, needs_probe), self._unsent = self._unsent, None
        expected = await self.learner.probe(self.probe.ids) if self.probe and needs_probe else None
        await self.engines.sync_weights(await self.learner.publish(self._version), self.learner, expected, has_changed)

    @property
    def _is_evaluating(self) -> bool:
        return self._evaluation is not None and not self._evaluation.done()

    async def _evaluation_ended(self) -> None:
        await self._tasks.until(lambda: not self._is_evaluating)

    async def _evaluate_if_due(self) -> None:
        if not self.evaluators or not self._is_due(self.config.eval_every):
            return
        if self._evaluation:
            await self.wait(self._evaluation_ended())
            await self._send_weights()
        if self.config.checkpoint.evaluated and self.step:
            await self._export(self.run.evaluated(self.step))
        if self.evaluates_aside:
            self._evaluated_step = self.step
            self._has_batch.clear()
            self._evaluation = self._tasks.spawn(self._evaluate_aside(self.step, self._version))
            return
        results = await self.wait(self._evaluate(self.step, self._version))
        await self._record(self.step, results)
        if self.on_evaluated:
            await self.on_evaluated(results)

    async def _evaluate_aside(self, step: int, version: int) -> None:
        if step < self._last_step:  # Its episodes would delay the batch that the learner is waiting for.
            await self._has_batch.wait()
        await self._record(step, await first(self._evaluate(step, version), self.supervisor.background.failure()))

    async def _evaluate(self, step: int, version: int) -> list[Evaluation]:
        self.display.status(f"Evaluating step {step}")
        if self.engines:
            await self.engines.settled()
        with self._timeline.span("evaluating", f"step {step}"):
            return [await evaluate(version) for evaluate in self.evaluators]

    async def _record(self, step: int, results: list[Evaluation]) -> None:
        self._write_timeline()
        rows = [{"step": step, **row, "elapsed_s": self._elapsed_s} for result in results for row in result.rows]
        episodes = [episode for result in results for episode in result.episodes]
        await self.episode_files.write_evaluations(step, results)
        self.run.append("evals", rows)
        for row in rows:
            for callback in self.callbacks:
                callback.evaluation(row)
            self.display.evaluation(row)
            self.guards.evaluation(row, episodes)
            await self.own_callbacks.tell("evaluation", row)

    async def measure(self) -> list[Evaluation]:
        """Evaluates whatever the learner holds now, and records nothing."""
        await self._publish(has_changed=True, is_wanted=True)
        return await self.wait(self._evaluate(self.step, self._version))

    async def save(self) -> None:
        await self._begin_saving()
        await self._finish_saving()

    async def _begin_saving(self) -> None:
        """Returns once the ranks have copied their state. The rest happens beside training."""
        await self._finish_saving()
        if self.step == self._saved:
            return
        self.display.status(f"Saving step {self.step}")
        state = {"source": self.source.state(), "guards": self.guards.state(), "elapsed_s": self._elapsed_s}
        if self.journal:
            state["journal"] = self.journal.begin_checkpoint()
        partial = self.run.checkpoints.begin(self.step)
        self._between_steps = False  # A save that fails is not tried again.
        with self._timeline.span("saving", f"step {self.step}"):
            await self.learner.begin_saving(partial.learner)
        self._saved, self._between_steps = self.step, True
        self._saving = self._tasks.spawn(self._commit(partial, state))

    async def _commit(self, partial: Checkpoint, state: dict[str, Any]) -> None:
        if isinstance(self.source, SavesFiles):
            state["source"] = await self.source.save(state["source"], partial.path)
        await self.learner.finish_saving()
        if self._evaluation and self._evaluated_step < partial.step:  # A resumed run could not make it up.
            await first(asyncio.wait([self._evaluation]), self.stop.wait())
        await in_thread(self.run.sync)
        await in_thread(self.run.checkpoints.commit, partial, state, self.config.checkpoint.keep, hurry=self.run.hurry)
        if self.journal:
            await self.journal.checkpoint_saved(partial.step)
        address = self.run.address(partial.path.with_name(f"step-{partial.step:06d}"))
        await self.own_callbacks.tell("checkpoint", partial.step, str(address))

    async def _finish_saving(self) -> None:
        if self._saving:
            await self._saving

    async def _export(self, folder: Path) -> None:
        self.display.status("Writing the model")
        partial = await in_thread(self.run.begin_model, folder, hurry=self.run.hurry)
        await self.learner.export(partial)
        await in_thread(self.run.commit_model, folder, hurry=self.run.hurry)
