"""A report as one file, which holds as many of the episodes as it has room for."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rl.core.disk import write_atomically
from rl.core.errors import UserError
from rl.runs.folder import SPLITS, RunFolder
from rl.runs.report import timeline
from rl.runs.report.blobs import Blobs, pack
from rl.runs.report.contents import Contents
from rl.runs.report.document import document
from rl.runs.report.episodes import Episodes
from rl.runs.report.evaluations import held_out_tasks
from rl.runs.report.index import has_fault, index_of, read_groups

Row = dict[str, Any]

_WINDOWS = 100
_FOR_AN_EVALUATION = 0.15  # Of the budget.


def write_report(runs: list[RunFolder], path: Path, max_mb: float, warn: Callable[[str], None]) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"{path} cannot be written.\nChoose another file with --to.")
    if not max_mb >= 0:
        raise UserError(f"--max-mb is {max_mb:g}.\nGive 0 or more.")
    contents, blobs = Contents(runs, warn), Blobs()
    if not contents.runs:
        raise UserError("No stage has finished a step yet.\nTry again later, or follow the run with --serve.")
    summary = contents.summary()
    for run in summary["runs"]:
        name = run["name"]
        room = _Room(contents.episodes(name), max_mb * 1e6 / len(contents.runs))
        run["blobs"] = {
            "windows": _windows(contents.run(name), run["curves"]["step"], blobs),
            "evaluations": blobs.add(pack(held_out_tasks(contents.run(name)))),
            "episodes": room.fill(blobs),
        }
        run["isThinned"] = room.is_thinned
        if room.is_thinned:
            warn(f"Only some episodes of {name} fit in the file. Raise --max-mb, or read them all with --serve.")
    write_atomically(path, document(summary, blobs))


def _windows(run: RunFolder, steps: list[int], blobs: Blobs) -> dict[int, int]:
    """Spread over the run, and ending with its last."""
    numbers = sorted(set(map(timeline.window_of, steps)), reverse=True)
    wanted = set(numbers[:: max(1, math.ceil(len(numbers) / _WINDOWS))])
    return {number: blobs.add(pack(window)) for number, window in timeline.windows(run, wanted).items()}


class _Room:
    """Divides a budget of bytes among a run's steps, by the size of their files, from the newest to the oldest.

    A step may overdraw its share by one group. Older steps are then passed over, unread, until that is repaid.
    """

    def __init__(self, episodes: Episodes, budget: float) -> None:
        self._episodes, self._left = episodes, budget
        self._allowance = 0.0
        self._held: dict[str, dict[int, Row]] = {split: {} for split in SPLITS}
        self.is_thinned = False

    def fill(self, blobs: Blobs) -> dict[str, dict[int, Row]]:
        """For each split and step that got any room, the blobs of its index and of its groups."""
        paths = {split: self._episodes.run.episode_steps(kind) for split, kind in SPLITS.items()}
        sizes = {(step, split): path.stat().st_size for split, own in paths.items() for step, path in own.items()}
        budget, whole = self._left, sum(sizes.values())
        # The page compares the first evaluation with the last, so these two have room set aside.
        for step in sorted({min(paths["eval"]), max(paths["eval"])}) if paths["eval"] else ():
            self._allowance = budget * max(_FOR_AN_EVALUATION, sizes.pop((step, "eval")) / whole)
            self._hold("eval", step, blobs)
        room_per_byte, self._allowance = self._left / max(1, sum(sizes.values())), 0.0
        for step, split in sorted(sizes, reverse=True):
            self._allowance += room_per_byte * sizes[step, split]
            self._hold(split, step, blobs)
        return self._held

    def _hold(self, split: str, step: int, blobs: Blobs) -> None:
        groups = sorted(self._fitting_groups(split, step), key=lambda group: group["line"])
        if groups:
            index = [{key: value for key, value in group.items() if key not in ("about", "told")} for group in groups]
            packed = {"index": pack(index), "groups": pack(groups)}
            used = sum(map(len, packed.values()))
            self._allowance, self._left = self._allowance - used, self._left - used
            self._held[split][step] = {name: blobs.add(blob) for name, blob in packed.items()}

    def _fitting_groups(self, split: str, step: int) -> Iterator[Row]:
        """Those with faults come first."""
        if self._allowance <= 0:
            self.is_thinned = True
            return
        path, token_metrics = self._episodes.path(split, step), self._episodes.token_metrics(split, step)
        index, used = index_of(path), 0
        for wants_faults in (True, False):
            entries = [entry for entry in index if has_fault(entry) == wants_faults]
            for line, records in read_groups(path, entries):
                if used >= self._allowance:
                    self.is_thinned = True
                    return
                group = self._episodes.describe(line, records, token_metrics)
                used += len(pack(group))
                if used > self._left:
                    self.is_thinned = True
                    return
                yield group
