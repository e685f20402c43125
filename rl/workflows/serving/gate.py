"""The held-out gate between the learner and users."""

from pathlib import Path

from rl.core.concurrency import in_thread
from rl.runs.analysis.summary import task_scores
from rl.runs.storage.lineage import Scores, Version, weights_of
from rl.trainer.evaluation import EvalSpec, Evaluation
from rl.trainer.loop import Loop, learners_turn
from rl.trainer.prepared import Prepared, fingerprint
from rl.trainer.trainer import Trainer
from rl.workflows.resuming import resolve
from rl.workflows.serving.releases import Releases
from rl.workflows.serving.verdict import judge, means


class Gate:
    """It also knows how the learner's weights descend from the served ones."""

    loop: Loop

    def __init__(self, trainer: Trainer, releases: Releases) -> None:
        self._run, self._actors, self._config = trainer.run, trainer.actors, trainer.prepared.recipe.serve
        self._releases, self._display = releases, trainer.display
        self._identity = _identity(trainer.prepared, releases.hardware)
        self.depth = self._resets = 0

    def state(self) -> dict[str, int]:
        return {"depth": self.depth, "resets": self._resets}

    def restore(self, state: dict[str, int] | None, step: int) -> None:
        lineage = self._releases.lineage
        self.depth, self._resets = (state["depth"], state["resets"]) if state else (0, lineage.resets)
        if step < lineage.latest:  # The checkpoint that was promoted has been lost.
            self._resets = -1

    @property
    def latest_promoted(self) -> int:
        return self._releases.lineage.latest

    def staleness(self) -> dict[int, int]:
        """Of each version whose replies may still train."""
        behind = {step: self.depth - depth for step, depth in self._releases.lineage.served.depths.items()}
        return {step: count for step, count in behind.items() if 0 <= count <= (self._config.max_staleness or 0)}

    async def open(self) -> None:
        """Has the servers take up the promoted version, which at first is the model itself."""
        async with self._releases.lock:
            lineage = self._releases.lineage
            if not lineage.versions:
                lineage = lineage.promoted(
                    0, Version(depths={0: 0}, probe=await self._keep(0), hardware=self._releases.hardware), 1
                )
            await self._releases.record(lineage)

    async def align(self) -> None:
        """Takes the learner back to the served version if it must go there, and has that evaluated if it never was."""
        lineage = self._releases.lineage
        too_far = self.depth - lineage.depth >= (self._config.max_staleness or 0)
        if self._resets == lineage.resets and not too_far and lineage.served.gate == self._identity:
            return
        if self._resets == lineage.resets and too_far:
            self._display.say(
                f"Nothing passed within serve.max_staleness, so learning restarts from step {lineage.step}."
            )
        await self._actors.learner.load((await in_thread(weights_of, self._run, lineage.step)).learner)
        self.depth, self._resets = lineage.depth, lineage.resets
        if lineage.served.gate != self._identity:
            self._display.say(f"Evaluating the served step {lineage.step} on the gate as it is now.")
            await self._note(_scores(await self.loop.measure()))

    async def _note(self, scores: Scores) -> None:
        async with self._releases.lock:
            if (lineage := self._releases.lineage.model_copy(deep=True)).resets == self._resets:
                lineage.served.gate, lineage.served.scores, lineage.served.best = self._identity, scores, means(scores)
                await self._releases.record(lineage)

    async def review(self, results: list[Evaluation]) -> None:
        releases, scores, step = self._releases, _scores(results), self.loop.step
        lineage = releases.lineage
        if lineage.resets != self._resets:  # It descends from a version that was withdrawn meanwhile.
            return
        if self.depth == lineage.depth and lineage.served.gate != self._identity:
            await self._note(scores)
        if self.depth == lineage.depth or step <= lineage.latest or lineage.served.gate != self._identity:
            return
        decision, why = judge(scores, lineage.served, self._config)
        probe = None
        if decision == "promoted":
            await self.loop.save()  # So that a resumed learner is never behind what is served.
            probe = await self._keep(step)
        async with releases.lock:
            if releases.lineage.resets != self._resets:
                return
            if decision == "promoted":
                await releases.record(lineage.promoted(step, self._version(step, scores, probe), self._config.keep))
                releases.announce(decision, f"Step {step} is promoted, and users get it: {why}.")
                await in_thread(self._prune)
            elif decision == "discarded":
                await releases.record(lineage.model_copy(update={"resets": lineage.resets + 1}))
                releases.announce(
                    decision, f"Step {step} is discarded: {why}. Learning restarts from step {lineage.step}."
                )
            else:
                releases.announce(decision, f"Step {step} is held back: {why}. Users still get step {lineage.step}.")

    def _version(self, step: int, scores: Scores, probe: list[float] | None) -> Version:
        lineage = self._releases.lineage
        depths = {ancestor: lineage.served.depths[ancestor] for ancestor in self.staleness()} | {step: self.depth}
        best = {env: max(mean, lineage.served.best[env]) for env, mean in means(scores).items()}
        return Version(
            depths=depths,
            parent=lineage.step,
            probe=probe,
            hardware=self._releases.hardware,
            gate=self._identity,
            scores=scores,
            best=best,
        )

    async def _keep(self, step: int) -> list[float] | None:
        """Writes the learner's weights. Gives its scores of the probe, which servers must match."""
        learner, probe, partial = self._actors.learner, self._actors.probe, self._run.promoted.begin(step)
        await learner.save(partial.learner, with_optimizer=False)
        await in_thread(self._run.promoted.commit, partial, {})
        if not probe or not step:
            return probe.untrained if probe else None
        async with learners_turn(learner, self._actors.engines):
            return await learner.probe(probe.ids)

    def _prune(self) -> None:
        for kept in self._run.promoted.all():
            if kept.step not in self._releases.lineage.versions:
                self._run.promoted.remove(kept)


def _scores(results: list[Evaluation]) -> Scores:
    return task_scores(episode for result in results for episode in result.episodes)


def _identity(prepared: Prepared, hardware: str) -> str:
    """Scores can be compared only while this stays the same."""
    recipe, resolved = prepared.recipe, resolve(prepared.recipe)
    files = (use.use.rpartition(":")[0] for keys, use in recipe.uses().items() if keys[0] == "envs")
    code = [Path(file).read_bytes() for file in files if file.endswith(".py")]
    sampling = recipe.seed, recipe.eval.samples, vars(EvalSpec.of(recipe).sampling), recipe.rollout.chat_template_kwargs
    settings = [resolved["envs"], resolved["frozen"], code, sampling, prepared.max_seq_len, hardware]
    if (reading := (resolved["rollout"]["parser"], recipe.rollout.tools_as_text)) != ("auto", False):
        settings.append(reading)  # Only if they are set, so that stores from before these keys keep their scores.
    return fingerprint(*prepared.held_out.values(), beside=settings)
