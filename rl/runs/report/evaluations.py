"""Each held-out task's score at each evaluation."""

import functools
from collections import defaultdict
from pathlib import Path
from typing import Any

from rl.core.transfers import Stamp
from rl.runs.analysis.statistics import within_range
from rl.runs.analysis.summary import task_scores
from rl.runs.folder import RunFolder
from rl.runs.report.index import index_entry, rounded, skim_groups

Row = dict[str, Any]

_CACHED_STEPS = 256


def held_out_tasks(run: RunFolder) -> list[Row]:
    """Under `at`, each has its mean reward and its group's line for each step that evaluated it."""
    tasks: dict[tuple[str, str], Row] = {}
    for step in run.episode_step_numbers("eval_episodes"):
        for group in _groups(run, step):
            about = {key: group[key] for key in ("env", "task", "asked")}
            task = tasks.setdefault((group["env"], group["task"]), about | {"at": {}})
            task["at"][step] = [rounded(group["score"]), group["line"]]
    return list(tasks.values())


def scores_at(run: RunFolder, step: int) -> dict[str, dict[str, float]]:
    """By environment and task."""
    scores: dict[str, dict[str, float]] = defaultdict(dict)
    for group in _groups(run, step):
        if group["score"] is not None:
            scores[group["env"]][group["task"]] = group["score"]
    return scores


def possible_interval(run: RunFolder, row: Row) -> tuple[float, float]:
    """That of a line of `evals.jsonl`, in which earlier releases stored ends beyond the range of the score."""
    ends = row["ci_low"], row["ci_high"]
    if within_range(*ends, [row["score"]]) == ends:  # Then the episodes need not be read.
        return ends
    return within_range(*ends, scores_at(run, row["step"])[row["env"]].values() or [row["score"]])


def _groups(run: RunFolder, step: int) -> list[Row]:
    path = run.episodes_path(step, "eval_episodes")
    return _scored_groups(path, Stamp.of(path))


@functools.lru_cache(_CACHED_STEPS)
def _scored_groups(path: Path, stamp: Stamp | None) -> list[Row]:
    groups = []
    for line, records in skim_groups(path) if stamp else ():
        entry = index_entry(line, records)
        score = task_scores(records).get(entry["env"], {}).get(entry["task"])
        groups.append({key: entry[key] for key in ("line", "env", "task", "asked")} | {"score": score})
    return groups
