"""What the page says about runs, apart from their episodes."""

import math
from collections import defaultdict, deque
from statistics import fmean

from rl.config.serving import ENDLESS
from rl.runs.analysis import balance
from rl.runs.analysis.statistics import paired
from rl.runs.analysis.summary import task_scores
from rl.runs.changes import changes
from rl.runs.folder import RunFolder
from rl.runs.monitoring.callback import Row, numbers
from rl.runs.monitoring.display import difference_text
from rl.runs.report.blobs import Blobs, pack
from rl.runs.storage.files import read_lines

_POINTS = 600
_EVENTS = 200
_WINDOW_STEPS, _WINDOWS = 8, 100


def describe_run(run: RunFolder, blobs: Blobs) -> Row:
    info, recipe, metrics, evals = run.info(), run.recipe(), run.rows("metrics"), run.rows("evals")
    status = info.get("status", "starting")
    events = [event for event in run.rows("events") if event["kind"] != "start"]
    steady = [row for row in metrics[1:][-50:] if "held_s" in row]
    shared = info.get("shares_gpus") or info.get("device") == "cpu"
    return {
        "status": "interrupted" if status == "running" and not run.is_locked() else status,
        "error": info.get("error"),
        "model": recipe.get("model"),
        "hardware": ", ".join(filter(None, (info.get(key) for key in ("backend", "device", "dtype")))),
        "steps": None if recipe.get("steps") == ENDLESS else recipe.get("steps"),
        "step": metrics[-1]["step"] if metrics else 0,
        "elapsed": max((row["elapsed_s"] for row in (*metrics, *evals)), default=0),
        "curves": _curves(metrics),
        "evals": [{"env": row["env"], **numbers(row)} for row in evals],
        "events": [_event(event) for event in events[-_EVENTS:]],
        "eventCount": len(events),
        "advice": balance.advice(steady, bool(shared))[1] if steady else None,
        "windows": _windows(run.rows("timeline") or [_learner_only(row) for row in metrics], blobs),
    }


def _event(event: Row) -> Row:
    examples = [str(example["completion"]) for example in event.get("examples", ())]
    return {"step": event["step"], "kind": event["kind"], "text": event["text"], "examples": examples}


def _curves(metrics: list[Row]) -> dict[str, list[list[float]]]:
    """Each figure's points, as step, seconds and value. Those of a long run are means of neighbours."""
    curves: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    recent: deque[Row] = deque(maxlen=balance.WINDOW)  # A step may find its batch ready, and take no time.
    for row in metrics:
        values, step_s = numbers(row), max(row["step_s"], 1e-6)
        recent.append(row)
        tokens = sum(line.get("completion_tokens") or line["trained_tokens"] for line in recent)
        values["tokens_per_s"] = tokens / max(sum(line["step_s"] for line in recent), 1e-6)
        for key in values.keys() & {"wait_s", "engine_idle_s"}:
            values[f"{key}_share"] = min(1.0, values[key] / step_s)
        for key, value in values.items():
            curves[key].append((row["step"], row["elapsed_s"], value))
    size = max(1, math.ceil(len(metrics) / _POINTS))
    return {
        key: [
            [float(f"{fmean(column):.6g}") for column in zip(*points[at : at + size], strict=True)]
            for at in range(0, len(points), size)
        ]
        for key, points in curves.items()
    }


def _learner_only(row: Row) -> Row:
    """For a run folder without timeline.jsonl."""
    began = row["elapsed_s"] - row["step_s"] + row["wait_s"]
    return {"step": row["step"], "spans": [["training", f"step {row['step']}", began, began + row["train_s"]]]}


def _windows(lines: list[Row], blobs: Blobs) -> list[Row]:
    """Stretches of a few steps, spread over the run, and ending with its last."""
    by_window: dict[int, list[Row]] = defaultdict(list)
    for line in lines:
        by_window[max(0, line["step"] - 1) // _WINDOW_STEPS].append(line)
    windows = list(by_window.values())[:: -max(1, math.ceil(len(by_window) / _WINDOWS))][::-1]
    return [
        {
            "label": f"steps {window[0]['step']} to {window[-1]['step']}",
            "blob": blobs.add(pack([span for line in window for span in line["spans"]])),
        }
        for window in windows
    ]


def compare_runs(runs: list[RunFolder]) -> Row:
    """How the recipes differ, and each run's last evaluation against the first run's."""
    settings: dict[str, list[str | None]] = {}
    for index, run in enumerate(runs[1:], 1):
        for key, old, new in changes(runs[0].recipe(), run.recipe()):
            settings.setdefault(key, [str(old)] * len(runs))[index] = str(new)
    first, *others = map(_last_scores, runs)
    pairs = {
        (index, env): paired(own[env], first[env]) for index, own in enumerate(others, 1) for env in own if env in first
    }
    count = sum(map(bool, pairs.values()))
    return {
        "settings": [[key, *values] for key, values in settings.items()],
        "differences": [[*key, difference_text(found.to_json(count))] for key, found in pairs.items() if found],
    }


def _last_scores(run: RunFolder) -> dict[str, dict[str, float]]:
    evals = run.rows("evals")
    return task_scores(read_lines(run.episodes_path(evals[-1]["step"], "eval_episodes"))) if evals else {}
