"""What a sweep found: a row for each setting, on the screen and in its folder."""

import csv
import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rl.core.buckets import Url, is_url, patiently
from rl.core.disk import write_atomically
from rl.core.transfers import write_object
from rl.runs.analysis.statistics import student_interval, within_range
from rl.runs.folder import SWEEP, RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.files import to_json

Row = dict[str, Any]

TABLE = "sweep.csv"
_FORMAT = 1
_LAST_SHARE = 0.1
_CELL_CHARACTERS = 48
_PATIENCE_S = 300.0


def final_scores(run: RunFolder) -> dict[str, Row]:
    """Each environment's last held-out score. Without any, the training reward or loss at the end of the run."""
    evals = {row["env"]: row for row in run.rows("evals") if row["score"] is not None}
    if evals:
        return {env: _score(row["score"], row["ci_low"], row["ci_high"]) for env, row in evals.items()}
    metrics = run.rows("metrics")
    for key in ("reward", "loss"):
        values = [row[key] for row in metrics if row.get(key) is not None]
        if values:  # One batch says more about its own tasks than about the model.
            return {f"training {key}": _score(fmean(values[-math.ceil(_LAST_SHARE * len(values)) :]))}
    return {}


def _score(mean: float, low: float | None = None, high: float | None = None) -> Row:
    return {"mean": mean, "ci_low": low, "ci_high": high}


def summary(setting: dict[str, str], runs: list[Row]) -> Row:
    """A setting's row, from those of its runs. With one seed, an interval is that run's own, over its tasks."""
    finished = [run for run in runs if run["status"] == "finished"]
    scores: dict[str, Row] = {}
    for name in dict.fromkeys(name for run in finished for name in run["scores"]):
        own = [run["scores"][name] for run in finished if name in run["scores"]]
        means = [score["mean"] for score in own]
        ends = _interval_over_seeds(name, own) if len(means) > 1 else (None, None)
        scores[name] = (own[0] if len(runs) == 1 else _score(fmean(means), *ends)) | {"seeds": len(means)}
    return {"setting": setting, "scores": scores, "runs": runs}


def _interval_over_seeds(name: str, scores: list[Row]) -> tuple[float, float]:
    means = [score["mean"] for score in scores]
    if name == "training loss":  # Small losses do not show that none can pass 1.
        return student_interval(means, lowest=0.0 if min(means) >= 0 else -math.inf)
    # A few means say little about the range of the scores. Each run's own interval is from all its tasks.
    ends = [score[end] for score in scores for end in ("ci_low", "ci_high") if score[end] is not None]
    return within_range(*student_interval(means), [*means, *ends])


def show_table(rows: list[Row], display: Display) -> None:
    names = _score_names(rows)
    table = [[*rows[0]["setting"], *names, "runs"]]
    for row in rows:
        scores = [_score_text(row["scores"].get(name)) for name in names]
        table.append([*map(_cell, row["setting"].values()), *scores, _statuses(row["runs"])])
    display.say()
    display.table(table)
    if any(score["ci_low"] is not None for row in rows for score in row["scores"].values()):
        over_tasks = "Intervals are at 95%, over the held-out tasks. With one seed, they leave out the luck of a run."
        display.say(over_tasks if len(rows[0]["runs"]) == 1 else "Means, with 95% intervals over the seeds.", "dim")
    for run in (run for row in rows for run in row["runs"] if run["status"] == "failed"):
        display.say(f"{run['name']} failed:\n{textwrap.indent(run['error'], '  ')}", "yellow")


def save_table(rows: list[Row], folder: Path | str) -> None:
    """The marker comes first, since it is what makes the folder a sweep's."""
    for name, text in ((SWEEP, to_json({"format": _FORMAT, "settings": rows}, indent=1) + "\n"), (TABLE, _csv(rows))):
        _write(folder, name, text)


def _write(folder: Path | str, name: str, text: str) -> None:
    if is_url(folder):
        url = Url.parse(str(folder)) / name
        patiently(url, lambda: write_object(url, text.encode()), _PATIENCE_S)
    else:
        write_atomically(Path(folder, name), text)


def _csv(rows: list[Row]) -> str:
    names, text = _score_names(rows), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    headings = [f"{name}{end}" for name in names for end in ("", " ci_low", " ci_high")]
    writer.writerow([*rows[0]["setting"], *headings, "finished", "failed", "runs"])
    for row in rows:
        figures = [row["scores"].get(name, {}).get(key) for name in names for key in ("mean", "ci_low", "ci_high")]
        statuses = [run["status"] for run in row["runs"]]
        counts = [statuses.count("finished"), statuses.count("failed"), len(statuses)]
        writer.writerow([*row["setting"].values(), *figures, *counts])
    return text.getvalue()


def _score_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["scores"]))


def _score_text(score: Row | None) -> str:
    if not score:
        return "-"
    ends = f" ({score['ci_low']:.3f} to {score['ci_high']:.3f})" if score["ci_low"] is not None else ""
    return f"{score['mean']:.3f}{ends}"


def _statuses(runs: Sequence[Row]) -> str:
    statuses = [run["status"] for run in runs]
    return ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))


def _cell(text: str) -> str:
    """Both ends, since paths differ at the one and prompts at either."""
    text, half = " ".join(text.split()), _CELL_CHARACTERS // 2
    return text if len(text) <= _CELL_CHARACTERS else f"{text[: half - 3]}...{text[-half:]}"
