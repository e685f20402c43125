"""All that the page can ask about some runs. A file holds the answers in advance, and a server gives them on demand."""

import os
import time
from collections.abc import Callable
from typing import Any

from rl.core.errors import UserError
from rl.core.groups import ENDINGS
from rl.core.transfers import Stamp
from rl.runs.analysis.statistics import paired
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import difference_text
from rl.runs.report.episodes import Episodes
from rl.runs.report.evaluations import scores_at
from rl.runs.report.index import FLAGS
from rl.runs.report.lineage import lineage
from rl.runs.report.recipes import differences
from rl.runs.report.summary import describe_run
from rl.runs.report.timeline import WINDOW_STEPS
from rl.runs.storage.files import read_lines

Row = dict[str, Any]

_WATCHED = ("run.json", "config.yaml", "metrics.jsonl", "evals.jsonl", "events.jsonl")


class Contents:
    """`runs` has each run by its name on the page. A pipeline is there as its stages."""

    def __init__(self, folders: list[RunFolder], warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._episodes: dict[str, Episodes] = {}
        self.follow(folders)

    def follow(self, folders: list[RunFolder]) -> None:
        """Takes a later view of the same folders, in which more stages or runs may have begun."""
        self._pipelines = [folder for folder in folders if folder.stages()]
        runs = [run for folder in folders for run in _begun_stages(folder)]
        self.runs = dict(zip(_names(runs), runs, strict=True))

    def stamp(self) -> str:
        """Changes whenever the summary may."""
        runs = [*self._pipelines, *self.runs.values()]
        files = [Stamp.of(run.fetch(run.path / name)) for run in runs for name in _WATCHED]
        return repr((files, [run.status() for run in runs]))

    def summary(self) -> Row:
        is_comparison = len(self.runs) > 1 and not self._pipelines
        return {
            "written": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
            "flags": FLAGS,
            "endings": ENDINGS,
            "windowSteps": WINDOW_STEPS,
            "runs": [{"name": name, **describe_run(run)} for name, run in self.runs.items()],
            "comparison": self._comparison() if is_comparison else None,
            "pipelines": [{"name": run.path.name, "table": lineage(run)} for run in self._pipelines],
        }

    def run(self, name: str) -> RunFolder:
        if name not in self.runs:
            raise UserError(f"This report has no run named {name!r}.\nIt has: {', '.join(self.runs)}.")
        return self.runs[name]

    def episodes(self, name: str) -> Episodes:
        run = self.run(name)
        if name not in self._episodes:
            self._episodes[name] = Episodes(run, self._warn)
        self._episodes[name].run = run
        return self._episodes[name]

    def _comparison(self) -> Row:
        """How the recipes differ, and each run's last evaluation against the first run's."""
        runs = list(self.runs.values())
        first, *others = map(_last_scores, runs)
        pairs = {
            (number, env): paired(own[env], first[env])
            for number, own in enumerate(others, 1)
            for env in own
            if env in first
        }
        count = sum(map(bool, pairs.values()))
        return {
            "settings": differences([run.recipe() for run in runs]),
            "differences": [[*key, difference_text(found.to_json(count))] for key, found in pairs.items() if found],
        }


def _begun_stages(folder: RunFolder) -> list[RunFolder]:
    """Those with a step. A stage such as `select` never has one."""
    if not folder.stages():
        return [folder]
    logs = {stage: stage.fetch(stage.path / "metrics.jsonl") for stage in folder.stages().values()}
    return [stage for stage, log in logs.items() if next(read_lines(log), None)]


def _names(runs: list[RunFolder]) -> list[str]:
    paths = [run.path.resolve() for run in runs]
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    if len(set(paths)) < len(paths):
        raise UserError("A run is given twice.\nGive each once.")
    return [os.path.relpath(path, os.path.commonpath(paths)) for path in paths]


def _last_scores(run: RunFolder) -> dict[str, dict[str, float]]:
    evals = run.rows("evals")
    return scores_at(run, evals[-1]["step"]) if evals else {}
