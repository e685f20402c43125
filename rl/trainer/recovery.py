"""Taking a run back to a checkpoint, when its learner is lost or a step did damage."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rl.core.concurrency import first, in_thread
from rl.core.errors import RunError
from rl.orchestrator.learner_pool import LearnerLost
from rl.orchestrator.runtime.actor import ActorLost
from rl.orchestrator.supervisor import Supervisor
from rl.runs.storage.checkpoints import Checkpoint
from rl.runs.storage.files import read_lines
from rl.trainer.guards import Damaged, trained_draws
from rl.trainer.loop import Loop, learners_turn


@dataclass
class Recovery:
    """Runs the loop, and runs it again from a checkpoint. Resuming, restarting and rolling back are this one path."""

    loop: Loop
    supervisor: Supervisor
    abandon_groups: Callable[[], Awaitable[None]]
    rollbacks: int = 0

    async def start(self, checkpoint: Checkpoint | None, has_worked: bool = False) -> None:
        """An error in the very first start would only recur, but a death may not."""
        while True:
            try:
                return await self.loop.wait(self._restart(checkpoint) if has_worked else self.loop.start(checkpoint))
            except LearnerLost as error:
                if not has_worked and not isinstance(error.__cause__, ActorLost):
                    raise
                self.supervisor.count("The learner", error, "learner")

    async def _restart(self, checkpoint: Checkpoint | None) -> None:
        async with learners_turn(self.loop.learner, self.loop.engines):
            await self.loop.start(checkpoint)

    async def train(self) -> None:
        loop = self.loop
        while True:
            try:
                return await first(loop.train(), loop.learner.watch())
            except LearnerLost as error:
                await self._halt()
                checkpoint = await in_thread(loop.run.checkpoints.latest, loop.display.warn, hurry=loop.run.hurry)
                then = f"Starting the learner again from {_name(checkpoint)}."
                self.supervisor.count("The learner", error, "learner", then)
            except Damaged as damage:
                await self._halt()
                checkpoint = await self._roll_back(damage)
            await in_thread(loop.run.rewind, checkpoint.step if checkpoint else 0, hurry=loop.run.hurry)
            await self.start(checkpoint, has_worked=True)

    async def _halt(self) -> None:
        self.loop.learner.stop()
        if self.loop.engines:
            self.loop.engines.withdraw()
        await self.loop.source.halt()
        await self.abandon_groups()

    async def _roll_back(self, damage: Damaged) -> Checkpoint | None:
        loop, (kind, text, since, _) = self.loop, damage.incident
        if loop.journal:  # Replaying would lead back to the same damage.
            await loop.journal.discard()
        saved, config = await in_thread(loop.run.checkpoints.whole, hurry=loop.run.hurry), loop.config.guard
        spoilt = [checkpoint for checkpoint in saved if checkpoint.step >= since]
        # With no earlier one left, the oldest is still better than the start of a long run.
        if spoilt == saved and (since > loop.config.checkpoint.every or loop.run.model.exists()):
            spoilt = spoilt[:-1]
        for later in spoilt:
            await in_thread(loop.run.checkpoints.remove, later, hurry=loop.run.hurry)
        checkpoint = await in_thread(loop.run.checkpoints.latest, loop.display.warn, hurry=loop.run.hurry)
        ledger = (line for line in read_lines(loop.run.path / "ledger.jsonl") if line["step"] >= since)
        draws = await in_thread(trained_draws, ledger) + damage.draws
        self.rollbacks += 1
        text += f". Going back to {_name(checkpoint)}, and passing over {len(draws)} tasks. "
        text += f"With guard.{kind}=warn a run goes on instead."
        loop.event_log("rollback", text, cause=kind, to=checkpoint.step if checkpoint else 0, passed_over=draws)
        if self.rollbacks > config.max_rollbacks:
            raise RunError(
                f"{damage}. That makes {self.rollbacks} rollbacks, more than guard.max_rollbacks, so the run ends.\n"
                f"Lower learner.lr, or set guard.{kind}=warn. The same command resumes from {_name(checkpoint)}."
            ) from damage
        return checkpoint


def _name(checkpoint: Checkpoint | None) -> str:
    return f"step {checkpoint.step}" if checkpoint else "the start"
