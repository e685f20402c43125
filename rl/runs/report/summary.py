"""What the page knows about a run from its start: everything but the episodes and the timeline."""

from collections import Counter
from pathlib import Path

from rl.config.serving import ENDLESS
from rl.runs.analysis.diagnosis import diagnose
from rl.runs.folder import SPLITS, RunFolder
from rl.runs.monitoring.callback import Row, numbers
from rl.runs.report.curves import curves
from rl.runs.report.evaluations import possible_interval
from rl.runs.report.recipes import settings
from rl.runs.storage.files import read_lines

_EVENTS = 200
_ORDINARY_EVENTS = ("scale", "branch", "stop", "promoted", "replay", "undone")


def describe_run(run: RunFolder) -> Row:
    info, recipe, metrics, evals = run.info(), run.recipe(), run.rows("metrics"), run.rows("evals")
    events = [event for event in run.rows("events") if event["kind"] != "start"] + _undone(run)
    return {
        "status": run.status(),
        "error": info.get("error"),
        "model": recipe.get("model"),
        "method": _method(run, recipe),
        "data": _data(run, recipe),
        "hardware": ", ".join(filter(None, (info.get(key) for key in ("backend", "device", "dtype")))),
        "steps": None if "command" in info or recipe.get("steps") == ENDLESS else recipe.get("steps"),
        "step": metrics[-1]["step"] if metrics else 0,
        "elapsed": max((row["elapsed_s"] for row in (*metrics, *evals)), default=0),
        "episodeCount": sum(row.get("episodes", 0) for row in metrics),
        "findings": [finding._asdict() for finding in diagnose(run, metrics)],
        "curves": curves(metrics),
        "evals": [_evaluation(run, row) for row in evals],
        "events": [_event(event) for event in events[-_EVENTS:]],
        "rewinds": len(list((run.path / "discarded").glob("[0-9]*"))),
        "eventCount": len(events),
        "incidents": Counter(event["kind"] for event in events if event["kind"] not in _ORDINARY_EVENTS),
        "settings": settings(recipe),
        "graders": {env: list(config.get("graders", ())) for env, config in recipe.get("envs", {}).items()},
        "episodeSteps": {split: run.episode_step_numbers(kind) for split, kind in SPLITS.items()},
    }


def _method(run: RunFolder, recipe: Row) -> str:
    if command := run.info().get("command"):
        return f"rl {command}"
    method = recipe.get("algorithm", {}).get("use", "") if run.stage_use() == "rl" else run.stage_use()
    return f"{method} with LoRA" if recipe.get("learner", {}).get("lora") else method


def _undone(run: RunFolder) -> list[Row]:
    """An event for each time that steps were discarded. A resume leaves no other trace."""
    events = []
    for folder in sorted((run.path / "discarded").glob("[0-9]*")):
        steps = [row["step"] for row in read_lines(run.fetch(folder / "metrics.jsonl"))]
        if steps:
            which = f"Steps {steps[0]} to {steps[-1]} were" if len(steps) > 1 else f"Step {steps[0]} was"
            text = f"{which} undone by a resume, restart or rollback. The report shows what came after."
            events.append({"step": steps[-1], "kind": "undone", "text": text})
    return events


def _data(run: RunFolder, recipe: Row) -> list[str]:
    """A line for each source of tasks or rows."""
    files = [path for stage in recipe.get("stages", {}).values() for path in _names(stage.get("train"))]
    if files:
        return [", ".join(files)]
    lines = []
    for env, config in recipe.get("envs", {}).items():
        source = ", ".join(_names(config.get("train") or config["use"]))
        graders = ", ".join(config.get("graders", ()))
        name = env if source == env else f"{env} ({source})"
        lines.append(f"{name}, graded by {graders}" if graders else name)
    return lines


def _names(sources: object) -> list[str]:
    """A file goes without its folder, which the recipe shows."""
    listed = sources if isinstance(sources, list) else [sources]
    return [Path(name).name if name.startswith("/") else name for name in map(str, filter(None, listed))]


def _evaluation(run: RunFolder, row: Row) -> Row:
    kinds = {"loss": "log-probability", "kl": "negative KL", "baseline": "accuracy"}  # Of a stage's own score.
    unit = next((name for key, name in kinds.items() if key in row), "score")
    figures: Row = {"env": row["env"], "unit": unit, **numbers(row)}
    if "ci_low" in figures and "ci_high" in figures:
        figures["ci_low"], figures["ci_high"] = possible_interval(run, row)
    return figures


def _event(event: Row) -> Row:
    examples = [str(example["completion"]) for example in event.get("examples", ())]
    details = [event["traceback"]] if event.get("traceback") else examples
    is_ordinary = event["kind"] in _ORDINARY_EVENTS
    return {key: event[key] for key in ("step", "kind", "text")} | {"details": details, "isOrdinary": is_ordinary}
