"""The driver's side of the journal of calls: which groups have a file, what may be replayed, and what can go.

Calls never pass through here. Workers send them straight to the writer.
"""

import json
import logging
import secrets
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.core.concurrency import in_thread
from rl.core.disk import write_atomically
from rl.core.events import Report
from rl.core.groups import RolloutGroup, RolloutSummary
from rl.core.types import Draw
from rl.orchestrator.episode_store import EpisodeStore
from rl.orchestrator.journal_sender import JournalFile
from rl.orchestrator.runtime.actor import JournalFault
from rl.orchestrator.weight_history import WeightHistory
from rl.rollout.journal import SUFFIX, Found, Header
from rl.runs.storage.files import remove_folder

log = logging.getLogger(__name__)

FORMAT = 1
RETRACED_STEPS = 100
"""The most steps after a checkpoint whose calls are kept. It bounds the journal where checkpoints are rare."""
_HISTORY = "history.json"


@dataclass(frozen=True)
class JournalSpec:
    """What a run journals, and where."""

    folder: Path
    envs: Collection[str]
    most_staleness: int
    training_digest: str
    """Of all that decides which weights a batch leads to, such as the model and the learning rate."""


@dataclass
class _Entry:
    """A draw that has a file, or is about to get one."""

    header: Header
    oldest_step: int
    """None of its tokens is of earlier weights."""
    path: Path | None = None
    versions: set[int] = field(default_factory=set)
    """Those that sampled its calls before the run went back."""
    calls: int = 0
    """How many those are."""
    newest_step: int = 0
    """How far the engines had come by then. The group goes on only once they are there again."""
    closed_at: int | None = None
    """The step that trained or dropped it."""


class CallJournal:
    """A fault in it never ends the run, which then goes on without it."""

    def __init__(self, spec: JournalSpec, store: EpisodeStore, steps_of: Mapping[int, int], report: Report) -> None:
        self.history = WeightHistory(0, None)
        self._spec, self._store, self._steps_of, self._report = spec, store, steps_of, report
        self._entries: dict[Draw, _Entry] = {}
        self._saved_step = self._saving_step = 0
        self._is_on = True

    async def recover(self, step: int, digest: str | None, has_checkpoint: bool) -> None:
        """Takes up what is on disk, for a run that goes on from `step`. `digest` is the history's at that step."""
        self.history, self._entries = WeightHistory(step, digest), {}
        self._saved_step = self._saving_step = step
        if not self._is_on:
            return
        async with self._giving_up_on_faults():
            saved = await in_thread(self._read_history)
            history = self._fitting_history(saved, step, digest) if saved else None
            has_changed = saved.get("training") != self._spec.training_digest
            if not history or (has_changed and not has_checkpoint):  # Then even the model may be another.
                await in_thread(self._empty_folder)
                return
            self.history = history
            found: list[Found] = await self._store.call("survey_journal", self._spec.folder)
            if has_changed:  # The same batches would lead to other weights, and other graders may drop other groups.
                history.stop_retracing()
                found = [file._replace(header=file.header._replace(dropped=None)) for file in found]
            known = history.versions()
            self._entries = {file.header.draw: self._entry_of(file, file.versions & known) for file in found}

    def _entry_of(self, file: Found, versions: set[int]) -> _Entry:
        steps = [self._steps_of[version] for version in versions] or [min(file.header.step, self.history.last_step)]
        return _Entry(file.header, min(steps), file.path, versions, file.calls, max(steps))

    def _read_history(self) -> dict[str, Any]:
        path = self._spec.folder / _HISTORY
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError:
            log.warning("%s is damaged, so no call is replayed", path, exc_info=True)
            return {}

    def _fitting_history(self, saved: dict[str, Any], step: int, digest: str | None) -> WeightHistory | None:
        history = WeightHistory.from_json(saved["steps"], step, digest) if saved["format"] == FORMAT else None
        # A run that was deleted and begun again would give the same numbers to other weights.
        if not history or max(history.versions(), default=-1) > max(self._steps_of, default=-1):
            return None
        history.keep_versions(self._steps_of)
        return history

    def announce(self, finished: Collection[Draw]) -> None:
        """Tells the user what a resume has found. `finished` are the draws that the checkpoint holds whole."""
        counts = [entry.calls for draw, entry in self._entries.items() if entry.versions and draw not in finished]
        if not counts:
            return
        text = f"The journal holds {sum(counts):,} finished calls of {len(counts):,} groups, to be replayed."
        if self.history.next_batch:
            text += f" They also repeat the lost steps, up to step {self.history.last_step}."
        self._report("replay", text, calls=sum(counts), groups=len(counts))

    def first_steps(self, draw: Draw, policy_step: int) -> list[int]:
        """The steps that the draw's oldest token could be of. The earlier the one chosen, the more is replayed."""
        entry = self._entries.get(draw)
        if not entry:
            return [policy_step]
        return sorted({self._steps_of[version] for version in entry.versions} | {max(policy_step, entry.newest_step)})

    def begin(self, draw: Draw, step: int, oldest_step: int) -> None:
        """The draw was admitted at `step`, and may train tokens from `oldest_step` on."""
        if self._is_on and draw.env in self._spec.envs:
            entry = self._entries.setdefault(draw, _Entry(Header(draw, step), oldest_step))
            entry.oldest_step = oldest_step

    def must_wait(self, draw: Draw, policy_step: int) -> bool:
        """Whether it had got to weights that the run has yet to retrace."""
        return draw in self._entries and self._entries[draw].newest_step > policy_step

    def begin_sampling(self, draw: Draw, policy_step: int) -> int:
        """Returns the step that sets the temperature. A group with calls to replay keeps the one that it had."""
        entry = self._entries.get(draw)
        if not entry:
            return policy_step
        entry.oldest_step = min(entry.oldest_step, policy_step)
        if entry.versions.isdisjoint(self._usable(entry)):
            entry.header = Header(draw, policy_step)
        return entry.header.step

    def _usable(self, entry: _Entry) -> set[int]:
        return set() if entry.header.dropped else self.history.versions(entry.oldest_step, self.history.reached)

    async def open(self, draw: Draw) -> tuple[JournalFile, Any] | tuple[()]:
        """For an attempt at a group: its file, and a handle on the calls to replay. Nothing if it is not journalled."""
        entry = self._entries.get(draw)
        if not entry:
            return ()
        path = self._spec.folder / f"{secrets.token_hex(12)}{SUFFIX}"
        async with self._giving_up_on_faults():
            arguments = entry.path, path, entry.header, self._usable(entry)
            content, (size, discarded) = await self._store.call_storing("carry_over_journal", *arguments)
            entry.path = path
            return JournalFile(path, size, discarded), content
        return ()

    async def drop(self, draw: Draw, reason: str) -> None:
        """Replayed, the group would hold the place in the scheduler that the draw after it took, and so evict that."""
        if draw in self._entries:
            entry = self._entries[draw]
            entry.header = entry.header._replace(dropped=reason)
            await self.open(draw)

    def why_dropped(self, draw: Draw) -> str | None:
        """If that happened before the run went back."""
        return self._entries[draw].header.dropped if draw in self._entries else None

    async def act_on_faults(self, rollouts: list[RolloutSummary]) -> None:
        """Those that a worker met while it played these."""
        for rollout in rollouts:
            if rollout.replayed and rollout.replayed.fault:
                await self._give_up(rollout.replayed.fault)

    def advance(self, groups: list[RolloutGroup], dropped: list[RolloutGroup]) -> None:
        """The next step trains these groups."""
        if not self.history.is_retraced_by(groups):
            self.stop_retracing()
        self.history.advance(groups)
        for group in (*groups, *dropped):
            if group.draw in self._entries:
                self._entries[group.draw].closed_at = self.history.reached

    def stop_retracing(self) -> None:
        if not self.history.next_batch:
            return
        self._report(
            "replay",
            f"Step {self.history.reached + 1} cannot be repeated, because its episodes or scores now differ. "
            "Calls that were made after it are sampled again.",
        )
        self.history.stop_retracing()
        known = self.history.versions()
        for entry in self._entries.values():
            entry.versions &= known
            entry.newest_step = min(entry.newest_step, self.history.reached)

    async def add_version(self, version: int) -> None:
        """Before any engine gets it, so that every journalled call is of a version that the history knows."""
        self.history.add_version(version)
        async with self._giving_up_on_faults():
            await self._prune()
            if self._is_on:
                saved = {"format": FORMAT, "training": self._spec.training_digest, "steps": self.history.to_json()}
                await in_thread(write_atomically, self._spec.folder / _HISTORY, json.dumps(saved))

    def begin_checkpoint(self) -> str | None:
        """What the checkpoint of the latest step must hold for `recover`."""
        self._saving_step = self.history.reached
        return self.history.digest

    async def checkpoint_saved(self, step: int) -> None:
        self._saved_step = step
        async with self._giving_up_on_faults():
            await self._prune()

    async def _prune(self) -> None:
        """Keeps what a resume from the checkpoint could replay, and what the groups in progress have sampled."""
        staleness = self._spec.most_staleness
        before_checkpoint = range(self._saved_step - staleness)
        next_checkpoint = self._saving_step if self._saving_step > self._saved_step else self.history.reached
        beyond_retracing = range(self._saved_step + RETRACED_STEPS + 1, next_checkpoint - staleness)
        self.history.forget(before_checkpoint)
        self.history.forget(beyond_retracing)

        def is_useless(entry: _Entry) -> bool:
            is_saved = entry.closed_at is not None and entry.closed_at <= self._saved_step
            return is_saved or entry.oldest_step in before_checkpoint or entry.oldest_step in beyond_retracing

        useless = [self._entries.pop(draw) for draw, entry in list(self._entries.items()) if is_useless(entry)]
        if useless:
            await in_thread(_remove_files, [entry.path for entry in useless if entry.path])

    async def discard(self) -> None:
        """Nothing so far will be replayed. `recover` begins a new journal."""
        self._entries = {}
        self.history.stop_retracing()
        await in_thread(remove_journal, self._spec.folder)

    async def close(self) -> None:
        """The run has trained its last step, or can no longer write here."""
        self._is_on = False
        try:
            await self.discard()
        except OSError as error:
            log.warning("The journal could not be removed", exc_info=error)

    def _empty_folder(self) -> None:
        remove_journal(self._spec.folder)
        self._spec.folder.mkdir(parents=True)

    @asynccontextmanager
    async def _giving_up_on_faults(self) -> AsyncIterator[None]:
        try:
            yield
        except (OSError, JournalFault) as error:
            log.warning("The journal failed", exc_info=error)
            await self._give_up(str(error))

    async def _give_up(self, cause: str) -> None:
        """It also deletes the journal, since on a full disk a checkpoint needs the room more."""
        if not self._is_on:
            return
        await self.close()  # First, since the event needs room too.
        self._report(
            "journal",
            f"The journal of calls in {self._spec.folder} cannot be written: {cause}\n"
            "The run goes on without it until it is next resumed, so a crash loses the episodes in progress.",
        )


def remove_journal(folder: Path) -> None:
    """Without its history no call is replayed, so that goes first. The rest is moved out of the writer's reach."""
    (folder / _HISTORY).unlink(missing_ok=True)
    removed = folder.with_name(f"{folder.name}.old")
    remove_folder(removed)
    if folder.exists():
        remove_folder(folder.rename(removed))


def _remove_files(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
