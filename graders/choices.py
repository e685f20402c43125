"""Grading the answer to a multiple-choice question."""

import re
from string import ascii_uppercase
from typing import Any

import rl

from .choices_extract import Options, chosen, clean
from .references import cell, decoded, references, right_reply


def _right_reply(task: rl.Task, column: str = "answer", choices: str = "choices") -> str:
    return min(_options_and_right(task, column, choices)[1])


def _options_and_right(task: rl.Task, column: str, choices: str) -> tuple[Options, set[str]]:
    columns = rl.COLUMNS["choices"] if choices == "choices" else (choices,)
    texts, labels = _texts_and_labels(next(filter(None, map(task.data.get, columns)), None))
    options = Options(_without_letters([clean(text) for text in texts]))
    _require_unambiguous(cell(task, column), texts, labels)
    return options, {_right_letter(text.strip(), texts, labels, options) for text in references(task, column)}


@rl.grader
@right_reply(_right_reply)
def choice(episode: rl.Episode, *, column: str = "answer", choices: str = "choices") -> float:
    """1 if the reply picks the right letter and no other. The reference is a letter, a choice, or an index from 0."""
    options, right = _options_and_right(episode.task, column, choices)
    picked = chosen(episode.completion, options)
    return float(len(picked) == 1 and picked <= right)


def _require_unambiguous(reference: Any, texts: list[str], labels: list[str]) -> None:
    """An integer is an index. Digits in a text may as well be an option."""
    digits = reference.strip() if isinstance(reference, str) else ""
    is_index = digits.isdecimal() and digits not in labels and int(digits) < len(texts)
    if is_index and digits in texts and texts[int(digits)] != digits:
        raise rl.UserError(f"its answer {digits!r} could be an index or a choice. Give the letter, or an integer")


def _texts_and_labels(listed: Any) -> tuple[list[str], list[str]]:
    """The options, and the row's own names for them if it has any."""
    listed = decoded(listed)
    if isinstance(listed, dict) and "text" in listed:
        texts, labels = listed["text"], listed.get("label", [])
    elif isinstance(listed, dict):
        labels = [label for label, text in listed.items() if text is not None]
        texts = [listed[label] for label in labels]
    elif not isinstance(listed, list | tuple):
        texts, labels = [], []
    elif all(isinstance(item, dict) and "text" in item for item in listed):
        texts, labels = [item["text"] for item in listed], [item.get("label", "") for item in listed]
    else:
        texts, labels = listed, []
    if len(texts) > len(ascii_uppercase):
        raise rl.UserError(f"it has {len(texts)} choices, and there are letters for only {len(ascii_uppercase)}")
    return [str(text).strip() for text in texts], [str(label) for label in labels]


def _without_letters(texts: list[str]) -> list[str]:
    """Some data sets begin each option with its letter, as in "A)21"."""
    pairs = zip(ascii_uppercase, texts, strict=False)
    prefixes = [re.match(rf"\(?{letter}[.):] ?", text) for letter, text in pairs]
    return [prefix.string[prefix.end() :] for prefix in prefixes if prefix] if all(prefixes) else texts


def _right_letter(reference: str, texts: list[str], labels: list[str], options: Options) -> str:
    if reference in labels:
        return ascii_uppercase[labels.index(reference)]
    named = {letter for letter, text in zip(ascii_uppercase, texts, strict=False) if text == reference}
    index = re.fullmatch(r"(\d+)(\.0)?", reference)
    if index and int(index[1]) < len(options.texts) and not (index[2] and named):
        return ascii_uppercase[int(index[1])]
    if reference in options.texts:
        return reference
    letters = named or chosen(reference, options)
    if len(letters) == 1:
        return letters.pop()
    if index or re.fullmatch(r"\(?[A-Za-z]\)?", reference):
        raise rl.UserError(f"its answer is {reference}, but it has only {len(options.texts)} choices")
    cause = "names several choices" if letters else "is no letter, index or choice"
    raise rl.UserError(f"its answer {reference!r} {cause}. Give the letter instead")
