"""The one training loop. It takes a source of batches; engines and evaluation are optional."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from rl.config.schema import Recipe
from rl.core.errors import RunError
from rl.core.sequences import Sequence
from rl.learner.step import Objective
from rl.orchestrator.engines import Engines
from rl.orchestrator.learner import Learner
from rl.runs.checkpoints import Checkpoint
from rl.runs.files import remove_folder, replace_folder
from rl.runs.folder import RunFolder, Versions
from rl.stages.evaluation import Evaluation
from rl.telemetry.display import Display
from rl.telemetry.prometheus import Exporter

T = TypeVar("T")


@dataclass
class Batch:
    """A step's work: the sequences of each optimizer update, and what to record about it."""

    updates: list[list[Sequence]]
    objective: Objective
    metrics: dict[str, Any] = field(default_factory=dict)
    episodes: list[dict[str, Any]] = field(default_factory=list)
    ledger: list[dict[str, Any]] = field(default_factory=list)


class Source(Protocol):
    samples: bool
    """Whether it needs each version on the engines. Otherwise they get only those that are evaluated."""

    async def wait(self) -> None:
        """Returns when a batch can be taken. Cancelling it loses nothing."""

    async def take(self, step: int) -> Batch:
        """The batch to train after `step` completed steps."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any], step: int) -> None: ...


class Stopped(Exception):
    """A signal asked the run to stop."""


async def unless_stopped(work: Awaitable[T], stop: asyncio.Event) -> T:
    """The result of `work`, which is cancelled if `stop` comes first."""
    task, signal = asyncio.ensure_future(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([task, signal], return_when=asyncio.FIRST_COMPLETED)
        if not task.done() or (stop.is_set() and not task.exception()):
            raise Stopped
        return task.result()
    finally:
        task.cancel()
        signal.cancel()


@asynccontextmanager
async def learners_turn(learner: Learner, engines: Engines | None) -> AsyncIterator[None]:
    """Where engines and learner take turns on a GPU, the engines sleep for the duration."""
    if not (engines and engines.take_turns):
        yield
        return
    await engines.set_asleep(True)
    yield
    await learner.release_memory()
    await engines.set_asleep(False)


@dataclass
class Loop:
    recipe: Recipe
    run: RunFolder
    versions: Versions
    source: Source
    learner: Learner
    engines: Engines | None
    evaluators: list[Callable[[], Awaitable[Evaluation]]]
    display: Display
    exporter: Exporter
    stop: asyncio.Event
    step: int = 0

    def __post_init__(self) -> None:
        self._saved = 0
        self._earlier_s = 0.0
        self._between_steps = True

    async def resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state()
        await self.learner.load(checkpoint.learner)
        self.source.restore(state["source"], checkpoint.step)
        self.step = self._saved = checkpoint.step
        self._earlier_s = state["elapsed_s"]

    async def train(self) -> None:
        """Trains to the last step. If it must end sooner, it saves what it can first."""
        try:
            await self._publish()
            if not any(row["step"] == self.step for row in self.run.rows("evals")):
                await self._evaluate_if_due()
            while self.step < self.recipe.steps:
                await self._step()
                await self._evaluate_if_due()
                if self._is_due(self.recipe.checkpoint.every):
                    await self._save()
        except (Stopped, RunError):
            if self._between_steps:
                await self._save_if_possible()
            raise
        await self._export()

    def _is_due(self, every: int) -> bool:
        return self.step in (0, self.recipe.steps) or (every > 0 and self.step % every == 0)

    @property
    def _elapsed_s(self) -> float:
        return self._earlier_s + time.monotonic() - self.display.began

    async def _step(self) -> None:
        began = time.monotonic()
        self.display.status(f"Sampling for step {self.step + 1}")
        await unless_stopped(self.source.wait(), self.stop)
        waited = time.monotonic()
        self.display.status(f"Training step {self.step + 1}")
        self._between_steps = False
        rates = self._rates()
        async with learners_turn(self.learner, self.engines):
            batch = await self.source.take(self.step)
            results = [await self._update(update, batch.objective, rates) for update in batch.updates if update]
        trained = time.monotonic()
        self.step += 1
        version = await self._publish()
        if batch.episodes:
            await asyncio.to_thread(self.run.write_episodes, self.step, batch.episodes)
        self.run.append("ledger", [{"step": self.step, **line} for line in batch.ledger])
        row = {"step": self.step, "elapsed_s": self._elapsed_s, **batch.metrics, **_learner_metrics(results)}
        reports = self.engines.take_reports() if self.engines else []
        row |= {
            "lr": rates["policy"],
            "version": version,
            "step_s": time.monotonic() - began,
            "wait_s": waited - began,
            "train_s": trained - waited,
            "weight_bytes": sum(report.bytes for report in reports),
            "weight_pause_s": sum(report.pause_s for report in reports),
        }
        self.run.append("metrics", [row])
        self._between_steps = True
        self.exporter.step(row)
        self.display.step(row, self.recipe.steps)

    def _rates(self) -> dict[str, float]:
        policy, critic, steps = self.recipe.learner.lr, self.recipe.critic, self.recipe.steps
        start = critic.warmup if critic else 0  # The policy's schedule begins when the critic is warm.
        rates = {"policy": policy.at(self.step - start, steps - start) if self.step >= start else 0.0}
        return rates | ({"critic": (critic.lr or policy).at(self.step, steps)} if critic else {})

    async def _update(self, update: list[Sequence], objective: Objective, rates: dict[str, float]) -> dict[str, float]:
        result = await self.learner.update(update, objective, rates)
        if not math.isfinite(result["grad_norm"]):
            raise RunError(
                f"The gradient of step {self.step + 1} is not finite, so the step was neither published nor saved.\n"
                "Lower learner.lr or check the loss. The same command resumes from the last checkpoint."
            )
        return result

    async def _publish(self) -> int:
        version = self.versions.new(self.step)
        if self.engines and (self.source.samples or self._is_due(self.recipe.eval.every)):
            await self.engines.offer(await self.learner.publish(version), self.learner)
        return version

    async def _evaluate_if_due(self) -> None:
        """The learner waits meanwhile, so every episode is of one version. Sampling goes on."""
        if not self.evaluators or not self._is_due(self.recipe.eval.every):
            return
        self.display.status(f"Evaluating step {self.step}")
        if self.engines:
            await unless_stopped(self.engines.settled(), self.stop)
        results = [await unless_stopped(evaluate(), self.stop) for evaluate in self.evaluators]
        rows = [{"step": self.step, **row, "elapsed_s": self._elapsed_s} for result in results for row in result.rows]
        if episodes := [episode for result in results for episode in result.episodes]:
            self.run.write_episodes(self.step, episodes, "eval_episodes")
        self.run.append("evals", rows)
        for row in rows:
            self.exporter.evaluation(row)
            self.display.evaluation(row)

    async def _save(self) -> None:
        if self.step == self._saved:
            return
        self.display.status(f"Saving step {self.step}")
        state = {"source": self.source.state(), "elapsed_s": self._elapsed_s}
        partial = self.run.checkpoints.begin(self.step)
        self._between_steps = False  # A save that fails is not tried again.
        await self.learner.save(partial.learner)
        self.run.sync()
        await asyncio.to_thread(self.run.checkpoints.commit, partial, state, self.recipe.checkpoint.keep)
        self._saved, self._between_steps = self.step, True

    async def _save_if_possible(self) -> None:
        try:
            await self._save()
        except RunError as error:
            self.display.warn(f"Step {self.step} could not be saved: {error}")

    async def _export(self) -> None:
        self.display.status("Writing the model")
        partial = self.run.path / ".model.partial"
        remove_folder(partial)
        await self.learner.export(partial)
        replace_folder(partial, self.run.model)


def _learner_metrics(results: list[dict[str, float]]) -> dict[str, Any]:
    """Means over a step's updates. They are null if it had nothing to train."""
    metrics: dict[str, Any] = dict.fromkeys(("loss", "grad_norm", "logprob_gap", "entropy"))
    sums: Counter[str] = Counter()
    for result in results:
        sums.update(result)
    tokens, nodes = sums.pop("tokens", 0), sums.pop("nodes", 0)
    metrics |= {
        name: total / (len(results) if name in ("loss", "grad_norm") else tokens) for name, total in sums.items()
    }
    if results and "logprob_gap" in results[0]:  # Later updates have moved away from the sampled weights.
        metrics["logprob_gap"] = results[0]["logprob_gap"] / results[0]["tokens"]
    return metrics | {"updates": len(results), "trained_tokens": tokens, "learner_tokens": nodes}
