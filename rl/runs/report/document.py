"""Putting the page together."""

import base64
import hashlib
import json
import os
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from string import Template

from rl.core.disk import write_atomically
from rl.core.errors import UserError
from rl.runs.folder import RunFolder
from rl.runs.report.blobs import Blobs
from rl.runs.report.episodes import FLAGS, Episodes
from rl.runs.report.figures import compare_runs, describe_run
from rl.runs.report.lineage import lineage

_SCRIPTS = ("basics.js", "charts.js", "timeline.js", "episodes.js", "main.js")


def write_report(runs: list[RunFolder], path: Path, max_mb: float, warn: Callable[[str], None]) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"{path} cannot be written.\nChoose another file with --to.")
    if not max_mb >= 0:
        raise UserError(f"--max-mb is {max_mb:g}.\nGive 0 or more.")
    pipelines = [{"name": run.path.name, "table": lineage(run)} for run in runs if run.stages()]
    compared = len(runs) > 1 and not pipelines
    runs = [stage for run in runs for stage in run.stages().values() or [run] if stage is run or stage.rows("metrics")]
    if not runs:
        raise UserError("No stage has finished a step yet.\nTry again later.")
    blobs, described = Blobs(), []
    for run, name in zip(runs, _names(runs), strict=True):
        episodes = Episodes(run, blobs, warn).gather(max_mb * 1e6 / len(runs))
        described.append({"name": name, **describe_run(run, blobs), "episodes": episodes})
    data = {
        "written": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "flags": FLAGS,
        "runs": described,
        "comparison": compare_runs(runs) if compared else None,
        "pipelines": pipelines,
    }
    script = "\n".join(map(_asset, _SCRIPTS))
    page = Template(_asset("page.html")).substitute(
        style=_asset("style.css"),
        script=script,
        # The page's policy lets only this script run, and nothing be fetched, whatever a model wrote.
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        blobs=blobs.html(),
    )
    write_atomically(path, page)


def _asset(name: str) -> str:
    return (resources.files("rl.runs.report") / "page" / name).read_text("utf-8")


def _names(runs: list[RunFolder]) -> list[str]:
    names = [run.path.resolve().name for run in runs]
    if len(set(names)) == len(names):
        return names
    paths = [run.path.resolve() for run in runs]
    if len(set(paths)) < len(paths):
        raise UserError("A run is given twice.\nGive each once.")
    return [os.path.relpath(path, os.path.commonpath(paths)) for path in paths]
