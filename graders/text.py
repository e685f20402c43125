"""Graders that compare the reply's text with a reference."""

import string
import unicodedata

import rl


def references(episode: rl.Episode, column: str) -> list[str]:
    """The accepted answers: the column's value, or each item if it is a list."""
    value = episode.task.data[column]
    found = [str(item) for item in (value if isinstance(value, list) else [value]) if item is not None]
    if not any(text.strip() for text in found):
        raise rl.UserError(f"its column {column!r} is empty")
    return found


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return text.rstrip(".!").strip(string.whitespace + "\"'`*").rstrip(".!") or text


@rl.grader
def exact(episode: rl.Episode, *, column: str = "answer", strict: bool = False) -> float:
    """1 if the reply is the reference. Unless `strict`: but for case, spacing, quotes and a final stop."""
    normalise = str.strip if strict else _plain
    return float(normalise(episode.completion) in map(normalise, references(episode, column)))
