"""Grading a mathematical answer."""

import dataclasses

import rl

from .maths_compare import same
from .maths_extract import boxes, final_answers
from .maths_notation import items, normalise, plain_number
from .text import references

_USUAL_COLUMNS = ("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "solution", "target", "label")


@rl.grader
def math(episode: rl.Episode, *, column: str = "answer", rounding: bool = True) -> float:
    """1 if the reply's one final answer equals the reference. With `rounding`, to three or more digits."""
    return float(any(_answers(episode.completion, reference, rounding) for reference in _references(episode, column)))


def _answers(reply: str, reference: str, rounding: bool) -> bool:
    found = final_answers(reply, numeric=plain_number(reference) is not None)
    answers = list(dict.fromkeys(map(normalise, found)))
    if not answers:
        return False
    # A problem with several solutions may be answered with a box for each.
    if 1 < len(answers) == len(items(reference)) and same(reference, ",".join(answers), rounding):
        return True
    return all(same(reference, answer, rounding) for answer in answers)


def _references(episode: rl.Episode, column: str) -> list[str]:
    row = dict(episode.task.data)
    for name, value in episode.task.data.items():
        if isinstance(value, dict):
            row.update({f"{name}.{key}": inner for key, inner in value.items()})
    if column == "answer" and row.get(column) is None:
        column = next((name for name in _USUAL_COLUMNS if _holds_answer(name, row.get(name))), column)
    flat = dataclasses.replace(episode, task=dataclasses.replace(episode.task, data=row))
    found = [final for text in references(flat, column) if (final := normalise(_final(text)))]
    if not found:
        raise rl.UserError(f"its column {column!r} holds no final answer. Add one, or set column to another.")
    return found


def _holds_answer(column: str, value: object) -> bool:
    if column == "solution" and isinstance(value, str):
        return _final(value) != value or len(value.split()) == 1
    return value is not None


def _final(reference: str) -> str:
    """The answer of a worked solution, or else the text itself."""
    if "####" in reference and "\\boxed" not in reference:
        return reference.rpartition("####")[2]
    if boxed := boxes(reference):
        return boxed[-1]
    return reference.rpartition("\nA:")[2]
