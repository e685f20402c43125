"""Reading the accepted answers from a row, in the shapes that data sets give them."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import rl

T = TypeVar("T")

# Those of Search-R1, SQuAD, TriviaQA and their like.
_ANSWER_KEYS = ("target", "text", "value", "aliases", "normalized_aliases", "answer", "answers", "ground_truth")
# "[1, 2]" is left out: it is an interval or a sequence more often than two answers.
_ENCODED = re.compile(r"""\[\s*(?:\{?\s*["'].*|-?[\d.]+\s*)?\]|\{\s*["'].*\}""", re.S)
_NUMPY_LIST = re.compile(r"""(?<!\\)(['"])\s+(?=['"])""")
_LONE_BACKSLASH = re.compile(r"\\\\|\\(?!u[0-9a-fA-F]{4}|[\"'/]|n(?!e\b|eq))")


def cell(task: rl.Task, column: str) -> Any:
    """The column's value, where `a.b` names a nested column. Raises KeyError if the row has none."""
    outer, _, inner = column.partition(".")
    if column not in task.data and inner:
        nested = decoded(task.data.get(outer))
        if isinstance(nested, dict) and inner in nested:
            return nested[inner]
    return task.data[column]


def references(task: rl.Task, column: str) -> list[str]:
    """Each answer that the column accepts."""
    found = [text for text in _answers(cell(task, column), column) if text.strip()]
    if not found:
        raise rl.UserError(f"its column {column!r} is empty")
    return found


def right_reply(reference: Callable[..., str]) -> Callable[[T], T]:
    """Gives a grader the `reference` by which `rl check` makes a reply that it should accept."""

    def attach(grader: T) -> T:
        grader.reference = reference  # type: ignore[attr-defined]
        return grader

    return attach


def first_reference(task: rl.Task, column: str = "answer") -> str:
    return references(task, column)[0]


def literal_references(task: rl.Task, column: str) -> list[str]:
    """The references, and the cell's own text, since a task may ask for that very JSON."""
    value = cell(task, column)
    if not isinstance(value, str) or not value.strip():
        return references(task, column)
    return [value, *filter(str.strip, _answers(value, column))]


def decoded(value: Any) -> Any:
    """The list or object that a text spells in JSON, or in Python as in a CSV from pandas. Otherwise the value."""
    if not isinstance(value, str) or not _ENCODED.fullmatch(value.strip()):
        return value
    # LaTeX is often written unescaped, and \frac would be read as a form feed.
    text = _LONE_BACKSLASH.sub(r"\\\\", value.strip())
    try:
        return json.loads(text)
    except ValueError:
        return _python_literal(text, otherwise=value)


def _python_literal(text: str, otherwise: str) -> Any:
    try:
        # NumPy prints no commas, and Python would join the strings.
        parsed = ast.literal_eval(_NUMPY_LIST.sub(r"\1, ", text))
    except (ValueError, SyntaxError, TypeError):
        return otherwise  # Brackets and quotes may be part of an ordinary answer.
    return parsed if isinstance(parsed, list | dict) else otherwise


def _answers(value: Any, column: str) -> list[str]:
    parsed = decoded(value)
    if parsed is None or parsed != parsed:  # pandas writes a blank cell as NaN.
        return []
    if isinstance(parsed, list | tuple):
        return [text for item in parsed for text in _answers(item, column)]
    if not isinstance(parsed, dict):
        return [str(parsed)]
    keys = [key for key in _ANSWER_KEYS if key in parsed]
    if keys:
        return [text for key in keys for text in _answers(parsed[key], column)]
    if isinstance(value, str):
        return [value]
    raise rl.UserError(
        f"its column {column!r} has the keys {', '.join(map(str, parsed)) or '(none)'}, and none is known to hold an "
        f"answer. Set column to {column}.KEY."
    )
