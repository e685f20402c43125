"""Removing repeated tasks, and training tasks that evaluation also asks."""

from collections.abc import Mapping

import numpy as np

from rl.core.types import Task
from rl.data.likeness import parts
from rl.data.rewording import reworded
from rl.data.tasks import TaskSet


def remove_duplicates(tasks: TaskSet, level: str) -> None:
    """Keeps the first of each. `level` is near, exact or none."""
    if level == "none" or _is_one_game(tasks):
        return
    tasks.remove(_repeated(tasks.likeness["exact"]), "exact duplicates")
    if level == "near":
        tasks.remove(_repeated(tasks.likeness["near"]), "near duplicates")
        later = [index for index, _ in reworded(tasks.likeness["facts"], lambda index: tasks[tasks.ids[index]])]
        tasks.remove(np.isin(np.arange(len(tasks)), later), "near duplicates")


def remove_overlap(train: TaskSet, held_out: Mapping[str, TaskSet], level: str) -> list[str]:
    """Returns a warning for each overlap that stays."""
    warnings = []
    for name, other in held_out.items():
        if not train or not other or not (shared := _overlap(train, other, level)).any():
            continue
        if shared.all():
            warnings.append(
                f"every training task is also an evaluation task of {name}. They are kept, so that score will not "
                "show how the model does on new tasks."
            )
        elif level == "none":
            warnings.append(f"{shared.sum():,} training tasks are also evaluation tasks of {name}, and are kept.")
        else:
            train.remove(shared, f"evaluation overlaps ({name})")
    return warnings


def report_removed(train: TaskSet, held_out: TaskSet) -> str:
    """A clause to end a note with, or nothing."""
    splits = (("train", train), ("eval", held_out))
    counts = [f"{count:,} {why} from {split}" for split, tasks in splits for why, count in tasks.removed.items()]
    return f"; removed {', '.join(counts)}" if counts else ""


def _repeated(keys: np.ndarray) -> np.ndarray:
    repeated = np.ones(len(keys), bool)
    repeated[np.unique(keys, return_index=True)[1]] = False
    return repeated


def _only_once(keys: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return (counts[inverse] == 1) & (keys != 0)


def _is_one_game(tasks: TaskSet) -> bool:
    """Whether all tasks open with one fixed prompt. An id may then be a seed, and not a mere label."""
    prompts = tasks.likeness["prompt"]
    return len(tasks) > 1 and bool((prompts == prompts[0]).all()) and not parts(tasks[tasks.ids[0]]).from_data


def _overlap(train: TaskSet, other: TaskSet, level: str) -> np.ndarray:
    ours, theirs = train.likeness, other.likeness
    shared = np.isin(ours["exact"], theirs["exact"])
    if _is_one_game(train):
        return shared & np.array([task_id in other for task_id in train.ids])
    if level != "near":
        return shared
    shared |= np.isin(ours["near"], theirs["near"])
    shared |= _same_question(ours, theirs, "question") | _same_question(ours, theirs, "prompt")

    def task_at(index: int) -> Task:
        return other[other.ids[index]] if index < len(other) else train[train.ids[index - len(other)]]

    facts = np.concatenate([theirs["facts"], ours["facts"]])
    for index, original in reworded(facts, task_at, among=np.intersect1d(theirs["facts"], ours["facts"][~shared])):
        if original < len(other) <= index:
            shared[index - len(other)] = True
    return shared


def _same_question(ours: np.ndarray, theirs: np.ndarray, key: str) -> np.ndarray:
    """Another source has other columns and another template, so only question and answer can be compared.

    Text that several evaluation tasks or several training prompts share does not identify a task.
    """
    distinct = ours[key][~_repeated(ours["prompt"])]
    theirs = theirs[_only_once(theirs[key]) & ~np.isin(theirs[key], distinct[_repeated(distinct)])]
    answered = theirs[theirs["answer"] != 0]
    same_answer = np.isin(ours[key] ^ ours["answer"], answered[key] ^ answered["answer"]) & (ours["answer"] != 0)
    lacks_answer = (ours["answer"] == 0) | ~np.isin(ours[key], answered[key])
    long_enough = ours["question"] != 0
    return same_answer | (lacks_answer & long_enough & _only_once(ours[key]) & np.isin(ours[key], theirs[key]))
