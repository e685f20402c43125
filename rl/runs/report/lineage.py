"""A pipeline in one table: where each stage's model and data came from, and what it changed."""

from pathlib import Path

from rl.runs.analysis.statistics import paired
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import difference_text, duration
from rl.runs.report.evaluations import scores_at


def lineage(pipeline: RunFolder) -> list[list[str]]:
    table = [["Stage", "Method", "From", "Time", "Effect"]]
    for name, run in pipeline.stages().items():
        recipe = run.recipe()
        if not recipe:
            table.append([name, "", "", "", "not begun"])
            continue
        stage = recipe["stages"][name]
        sources = [*(stage.get("among") or [recipe["model"]]), *stage.get("train", ()), stage.get("teacher")]
        sources += [frozen["model"] for frozen in recipe["frozen"].values()]
        elapsed_s = max((row.get("elapsed_s", 0) for row in (*run.rows("metrics"), *run.rows("evals"))), default=0)
        status = run.status()
        effect = _effect(run) if status == "finished" else status
        table.append([name, stage["use"], ", ".join(map(_source, filter(None, sources))), duration(elapsed_s), effect])
    return table


def _source(path: str) -> str:
    """A stage by its name, and a file without its folder, since this is also for publishing."""
    parts = Path(path).parts
    if "stages" in parts[-4:-1]:
        return parts[len(parts) - parts[::-1].index("stages")]
    return Path(path).name if path.startswith("/") else path


def _effect(run: RunFolder) -> str:
    info, evals = run.info(), run.rows("evals")
    if rows := info.get("rows"):
        return f"{rows['sft']:,} rows and {rows['pairs']:,} pairs from {rows['tasks']:,} tasks"
    if chosen := info.get("chosen"):
        return f"chose {chosen}"
    effects = []
    for env in dict.fromkeys(row["env"] for row in evals):
        own = [row for row in evals if row["env"] == env]
        if own[0]["step"]:  # The untrained model was not evaluated.
            effects.append(f"{env} {own[-1]['score']:.3f}")
            continue
        before, after = (scores_at(run, row["step"]) for row in (own[0], own[-1]))
        found = paired(after.get(env, {}), before.get(env, {}))
        change = f": {difference_text(found.to_json())}" if found else ""
        key, name = next(((key, f"{env} {key}") for key in ("kl", "loss") if key in own[0]), ("score", env))
        effects.append(f"{name} {own[0][key]:.3f} to {own[-1][key]:.3f}{change}")
    return "; ".join(effects) or "nothing was held out"
