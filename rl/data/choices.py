"""The options of a multiple-choice question, wherever a row keeps them."""

import re
import string
import unicodedata
from random import Random
from typing import Any

from rl.core.typed import text_of
from rl.core.types import derive_seed

LETTERS = string.ascii_uppercase


def option_texts(value: Any) -> list[str] | None:
    """From a list, from ARC's `{text, label}`, or from a mapping of letters. None for anything else."""
    if isinstance(value, dict):
        is_lettered = "".join(sorted(map(str, value))).upper() == LETTERS[: len(value)]
        value = [value[key] for key in sorted(value)] if is_lettered else value.get("text")
    if isinstance(value, str) and value.startswith("a ) "):  # As in MathQA.
        value = re.split(r" , (?=[b-z] \) )", value)
    if isinstance(value, list) and all(isinstance(option, dict) and "text" in option for option in value):
        value = [option["text"] for option in value]
    if not isinstance(value, list) or not 2 <= len(value) <= len(LETTERS):
        return None
    if any(isinstance(option, dict | list) for option in value):
        return None
    texts = list(map(text_of, value))
    labels = [re.match(rf"\s*\(?{letter}\s?[.):]\s*", text, re.I) for letter, text in zip(LETTERS, texts, strict=False)]
    if all(labels):  # They carry their letters already, as in AQuA.
        return [text[label.end() :] for text, label in zip(texts, labels, strict=True) if label]
    return texts


def shuffled(question: str, right: str, wrong: list[str]) -> tuple[list[str], str]:
    """The options in an order that the question decides, and the letter of the right one."""
    order = list(range(1 + len(wrong)))
    Random(derive_seed(unicodedata.normalize("NFKC", question).split())).shuffle(order)
    return [[right, *wrong][index].strip() for index in order], LETTERS[order.index(0)]


def listed(options: list[str]) -> str:
    return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def are_listed_in(text: str, options: list[str]) -> bool:
    """Whether each stands in `text` after its letter."""
    lettered = zip(LETTERS, options, strict=False)
    return all(re.search(rf"\b{letter}\W{{1,4}}{re.escape(option.strip())}", text, re.I) for letter, option in lettered)
