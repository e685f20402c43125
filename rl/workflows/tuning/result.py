"""The end of a search: the held-out scores of its best trade-offs, and a recipe that trains with the winner."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rl.config.layers import find_recipe
from rl.config.recipe import Recipe
from rl.core.disk import write_atomically
from rl.core.secrets import HIDDEN
from rl.core.types import Task
from rl.runs.analysis.statistics import paired
from rl.runs.analysis.summary import task_scores
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display, difference_text
from rl.runs.storage.files import read_lines, to_lines
from rl.workflows.resuming import resolve
from rl.workflows.tuning.bench import Bench
from rl.workflows.tuning.history import Candidate, History, Row


def _finalists(history: History) -> list[Candidate]:
    return list(dict.fromkeys([history.all()[0], *history.front()]))


def _path(run: RunFolder, candidate: Candidate, suffix: str) -> Path:
    return run.path / "held_out" / f"{candidate.name}{suffix}"


def unmeasured(run: RunFolder, history: History) -> list[Candidate]:
    return [candidate for candidate in _finalists(history) if not _path(run, candidate, ".json").exists()]


async def measure_finalists(
    run: RunFolder, history: History, bench: Bench, tasks: list[Task], display: Display
) -> None:
    (run.path / "held_out").mkdir(exist_ok=True)
    for candidate in unmeasured(run, history):
        display.phase(f"Measuring {candidate.name} on {len(tasks)} held-out tasks")
        scores, traces = await bench.measure(candidate, tasks, with_data=True)
        write_atomically(_path(run, candidate, ".jsonl"), to_lines(traces))
        write_atomically(_path(run, candidate, ".json"), to_lines([scores]))


def write_result(run: RunFolder, history: History, env: str) -> Row:
    """The winner is chosen by the search's tasks alone, so its held-out score is not flattered by the choice."""
    start, *others = finalists = _finalists(history)
    rewards = {c: task_scores(read_lines(_path(run, c, ".jsonl")))[env] for c in finalists}
    rows = []
    for candidate in finalists:
        found = paired(rewards[candidate], rewards[start]) if candidate != start else None
        held_out = json.loads(_path(run, candidate, ".json").read_text())
        difference = found and found.to_json(len(others))
        rows.append(
            {"name": candidate.name, "search": candidate.scores, "held_out": held_out, "difference": difference}
        )
    result = {"winner": history.front()[0].name, "front": [c.name for c in history.front()], "candidates": rows}
    write_atomically(run.path / "result.json", json.dumps(result, indent=2) + "\n")
    return result


def show_result(result: Row, display: Display) -> None:
    table = [["Harness", "Search", "Held-out", "Tokens", "Against 000, paired"]]
    for row in result["candidates"]:
        name, own = row["name"] + " (winner)" * (row["name"] == result["winner"]), row["held_out"]
        against = difference_text(row["difference"]) if row["difference"] else ""
        table.append([name, f"{row['search']['score']:.3f}", f"{own['score']:.3f}", f"{own['tokens']:,.0f}", against])
    display.say()
    display.table(table)
    winner = next(row for row in result["candidates"] if row["name"] == result["winner"])
    if not winner["difference"] or winner["difference"]["ci_low"] <= 0:
        display.warn("The winner does not clearly score higher than the starting harness on the held-out tasks.")


def write_recipe(
    run: RunFolder, name: str, overrides: Sequence[str], recipe: Recipe, env: str, winner: Candidate
) -> Path:
    """The user's recipe with its overrides, and the winner's files."""
    resolved, original = resolve(recipe), find_recipe(name, Path.cwd())
    values: Row = {"extends": str(original)}
    changed = [tuple(override.partition("=")[0].split(".")) for override in overrides]
    settings: dict[tuple[str, ...], Any]
    settings = {keys: functools.reduce(_below, keys, resolved) for keys in changed if keys[0] != "tune"}
    left_out = [".".join(keys) for keys, value in settings.items() if HIDDEN in str(value)]
    settings |= {
        ("run_dir",): f"runs/{original.stem}-tuned",
        ("envs", env, "files"): [str(path.relative_to(run.path)) for path in winner.files],
        ("tune",): None,
    }
    if (proposer := recipe.tune.proposer) and proposer.model and repr(proposer.model) not in repr(resolved["envs"]):
        settings["frozen", proposer.model] = None
    for keys, value in settings.items():
        section = values
        for key in keys[:-1]:
            if not isinstance(section.get(key), dict):
                section[key] = {}
            section = section[key]
        if ".".join(keys) not in left_out:
            section[keys[-1]] = value
    head = f"# Trains with the harness {winner.name}.\n" + "".join(
        f"# Give {key} again: it is secret.\n" for key in left_out
    )
    write_atomically(path := run.path / "best.yaml", head + yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
    return path


def _below(section: Any, key: str) -> Any:
    return section.get(key) if isinstance(section, dict) else None
