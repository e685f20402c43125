"""Writing a step's episodes and their token metrics, and choosing which of them are kept."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from rl.config.episodes import EpisodesConfig
from rl.core.concurrency import cancel, in_thread
from rl.core.groups import RolloutGroup
from rl.core.stored_sequences import EpisodeKey, StoredSequence
from rl.orchestrator.episode_store import EpisodeStore
from rl.orchestrator.learner_pool import Recording
from rl.rollout.grading.failures import has_failed
from rl.runs.folder import RunFolder
from rl.runs.storage.files import append_compressed
from rl.runs.storage.token_metrics import write_token_metrics
from rl.trainer.batches import Batch
from rl.trainer.evaluation import Evaluation

Row = dict[str, Any]


@dataclass
class EpisodeFiles:
    """The writer fills in stored episodes. Rows that a method of the user's own gives whole are written from here."""

    run: RunFolder
    config: EpisodesConfig
    store: EpisodeStore | None

    @asynccontextmanager
    async def beside_training(self, step: int, batch: Batch) -> AsyncIterator[Recording]:
        """Writes the batch's episodes during the block. Their file appears at its end, unless it raises.

        So does that of the token metrics which the block's updates have put into the recording.
        """
        groups, rows = self._kept(batch)
        if not groups:
            yield {}
            if batch.episodes and not batch.groups and self.config.keep != "none":
                await in_thread(self.run.write_episodes, step, batch.episodes)
            return
        assert self.store
        recorded = self._recorded(batch, groups, rows)
        recording: Recording = dict.fromkeys(recorded)
        with self.store.staging() as staged:
            reasons = [row["dropped"] for row in rows]
            writing = asyncio.create_task(self.store.write(staged, groups, rows))
            try:
                yield recording
                await self._write_token_metrics(step, recorded, recording)
                await writing
            finally:
                await cancel([writing])
            if reasons != [row["dropped"] for row in rows]:  # The step turned out not to train them.
                await self.store.write(staged, groups, rows)
            await in_thread(self.run.place_episodes, staged, step)

    def _kept(self, batch: Batch) -> tuple[list[RolloutGroup], list[Row]]:
        """Whole groups, in the batch's order, and their rows."""
        groups, keep = batch.groups, self.config.keep
        ends = list(itertools.accumulate(len(group.rollouts) for group in groups))
        chosen = [index for index, group in enumerate(groups) if group.rollouts and keep != "none"]
        if keep == "trained":
            chosen = [index for index in chosen if not groups[index].dropped]
        elif keep == "failed":
            chosen = [index for index in chosen if _any_failed(groups[index])]
        if self.config.max_groups:
            failed_first = sorted(chosen, key=lambda index: not _any_failed(groups[index]))
            chosen = sorted(failed_first[: self.config.max_groups])
        rows = [row for i in chosen for row in batch.episodes[ends[i] - len(groups[i].rollouts) : ends[i]]]
        return [groups[index] for index in chosen], rows

    def _recorded(self, batch: Batch, groups: list[RolloutGroup], rows: list[Row]) -> dict[EpisodeKey, Row]:
        """Of the kept groups, the rows of the first episodes that the learner will run, up to the limit in tokens."""
        sequences = (sequence for update in batch.updates for sequence in update)
        tokens = {sequence.episode: len(sequence) for sequence in sequences if isinstance(sequence, StoredSequence)}
        episodes = ((group.episodes.key, index) for group in groups for index in range(len(group.rollouts)))
        recorded, room = {}, self.config.token_metrics
        for episode, row in zip(episodes, rows, strict=True):
            if room <= 0:
                break
            if episode in tokens:
                recorded[episode] = row
                room -= tokens[episode]
        return recorded

    async def _write_token_metrics(self, step: int, rows: dict[EpisodeKey, Row], recording: Recording) -> None:
        found = [(rows[episode], metrics) for episode, metrics in recording.items() if metrics]
        trained = [(row, metrics) for row, metrics in found if not row["dropped"]]
        if trained:
            await in_thread(write_token_metrics, self.run.episodes_path(step, "token_metrics"), trained)

    async def write_evaluations(self, step: int, results: list[Evaluation]) -> None:
        groups = [group for result in results for group in result.groups]
        stored = [row for result in results if result.groups for row in result.episodes]
        whole = [row for result in results if not result.groups for row in result.episodes]
        if not groups:
            if whole:
                await in_thread(self.run.write_episodes, step, whole, "eval_episodes")
            return
        assert self.store
        with self.store.staging() as staged:
            await self.store.write(staged, groups, stored)
            if whole:
                await in_thread(append_compressed, staged, whole)
            await in_thread(self.run.place_episodes, staged, step, "eval_episodes")


def _any_failed(group: RolloutGroup) -> bool:
    return any(map(has_failed, group.rollouts))
