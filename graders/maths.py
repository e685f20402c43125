"""Grading a mathematical answer."""

import re

import rl

from .maths_compare import same
from .maths_extract import boxes, final_answers, in_sentence, stated_in_solution
from .maths_notation import WORD, items, normalise, plain_number
from .phrases import TAGGED
from .references import decoded, references, right_reply

_USUAL_COLUMNS = ("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "solution", "target", "label")
_MOST_WORDS = 8


def _boxed_reference(task: rl.Task, column: str = "answer") -> str:
    return f"\\boxed{{{_final_references(task, column)[0]}}}"


@rl.grader
@right_reply(_boxed_reference)
def math(episode: rl.Episode, *, column: str = "answer", rounding: bool = True) -> float:
    """1 if the reply's one final answer equals the reference. With `rounding`, to three or more digits."""
    accepted = map(normalise, _final_references(episode.task, column))
    return float(any(_answers(episode.completion, reference, rounding) for reference in accepted))


def _answers(reply: str, reference: str, rounding: bool) -> bool:
    numeric = plain_number(reference) is not None
    found = final_answers(reply, numeric)
    if not found:
        return False
    # A problem with several solutions may be answered with a box for each, and a solution may be repeated.
    answers = list(map(normalise, found))
    for listed in (answers, list(dict.fromkeys(answers))):
        if 1 < len(listed) == len(items(reference)) and same(reference, ", ".join(listed), rounding):
            return True
    return all(_is_right(answer, reference, numeric, rounding) for answer in dict.fromkeys(found))


def _is_right(answer: str, reference: str, numeric: bool, rounding: bool) -> bool:
    if same(reference, normalise(answer), rounding):
        return True
    values = in_sentence(answer, numeric)
    return bool(values) and all(same(reference, normalise(value), rounding) for value in values)


def _final_references(task: rl.Task, column: str) -> list[str]:
    if column == "answer" and task.data.get(column) is None:
        column = _usual_column(task)
    found = [final for final in map(_final, references(task, column)) if final and normalise(final)]
    if not found:
        raise rl.UserError(
            f"its column {column!r} holds no final answer: there is no closed \\boxed{{}}, and nothing follows "
            '"####" or "The answer is". Add one, or set column to another.'
        )
    return found


def _usual_column(task: rl.Task) -> str:
    filled = [name for name in _USUAL_COLUMNS if _is_filled(task, name)]
    # A solution that states no answer gives way to any other column.
    if "solution" in filled and not _states_answer(task.data["solution"]):
        filled.remove("solution")
        if not filled:
            raise rl.UserError(
                "it has no 'answer', and its 'solution' states no final answer. Add one, or set column to another."
            )
    return filled[0] if filled else "answer"


def _is_filled(task: rl.Task, column: str) -> bool:
    outer, _, inner = column.partition(".")
    if inner and column not in task.data:
        nested = decoded(task.data.get(outer))
        return isinstance(nested, dict) and nested.get(inner) is not None
    return column in task.data and task.data[column] is not None


def _states_answer(solution: object) -> bool:
    if not isinstance(solution, str) or decoded(solution) is not solution:
        return True
    return _final(solution) not in (None, solution) or len(solution.split()) == 1


def _final(reference: str) -> str | None:
    """The answer of a worked solution, or the text itself if it is short. None for a solution that states none."""
    boxed = boxes(reference)
    if boxed is None:
        return None
    if boxed:
        return boxed[-1]
    for marker in ("####", "\nA:"):
        _, marked, last = reference.rpartition(marker)
        line, _, more = last.strip().partition("\n")
        # Words after "####", with more text below them, are a heading.
        if marked and not (more and WORD.search(line)):
            return line
    if tagged := TAGGED.findall(reference):
        return tagged[-1]
    if stated := stated_in_solution(reference):
        return stated
    has_sentences = re.search(r"[.\u3002]\s+[A-Z]|\n\s*\S", reference.strip())
    return None if has_sentences and len(WORD.findall(reference)) > _MOST_WORDS else reference
