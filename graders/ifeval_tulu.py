"""The constraints of Tulu 3's RLVR-IFeval, by the names of its functions and their arguments.

Many resemble IFEval's, but ask for an exact count where those ask for a bound.
"""

import re
from collections.abc import Callable
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from .ifeval_checks import Text, count_sentences

Quantifier = Literal["at least", "around", "at most"]


def _meets(count: int, quantifier: Quantifier, wanted: int, slack: int) -> bool:
    if quantifier == "around":
        return abs(count - wanted) <= slack
    return count >= wanted if quantifier == "at least" else count <= wanted


def _word_count(reply: str, quantifier: Quantifier, n: NonNegativeInt) -> bool:
    return _meets(len(reply.split()), quantifier, n, slack=max(1, round(n / 10)))


def _sentence_count(reply: str, quantifier: Quantifier, n: NonNegativeInt) -> bool:
    return _meets(count_sentences(reply), quantifier, n, slack=1)


def _capital_words(reply: str, quantifier: Quantifier, n: NonNegativeInt) -> bool:
    return _meets(len(re.findall(r"\b[A-Z]+\b", reply)), quantifier, n, slack=0)


def _word_frequency(reply: str, word: Text, n: NonNegativeInt) -> bool:
    return len(re.findall(rf"(?<!\w){re.escape(word)}(?!\w)", reply, re.I)) == n


def _letter_frequency(reply: str, letter: Text, n: NonNegativeInt) -> bool:
    return reply.count(letter) == n


def _paragraph_count(reply: str, n: PositiveInt) -> bool:
    paragraphs = reply.split("* * *")
    return len(paragraphs) == n and all(paragraph.strip() for paragraph in paragraphs)


def _sections(reply: str, section_splitter: Text, n: NonNegativeInt) -> bool:
    return reply.count(section_splitter) == n


def _is_an_option(reply: str, options: list[Text]) -> bool:
    """Tulu's own function also pays for any fragment of an option."""
    return reply.strip().rstrip(".").casefold() in {option.rstrip(".").casefold() for option in options}


def _is_lowercase(reply: str) -> bool:
    return reply.islower()


def _is_uppercase(reply: str) -> bool:
    return reply.isupper()


TULU_CHECKS: dict[str, Callable[..., bool]] = {
    "validate_choice": _is_an_option,
    "validate_frequency_capital_words": _capital_words,
    "validate_lowercase": _is_lowercase,
    "validate_sections": _sections,
    "validate_uppercase": _is_uppercase,
    "validate_word_constraint": _word_count,
    "verify_keyword_frequency": _word_frequency,
    "verify_letter_frequency": _letter_frequency,
    "verify_paragraph_count": _paragraph_count,
    "verify_sentence_constraint": _sentence_count,
}

# Those that IFEval has too: its name for each, and for the arguments that it calls otherwise.
AS_IN_IFEVAL: dict[str, tuple[str, dict[str, str]]] = {
    "validate_end": ("startend:end_checker", {}),
    "validate_forbidden_words": ("keywords:forbidden_words", {}),
    "validate_highlighted_sections": ("detectable_format:number_highlighted_sections", {"n": "num_highlights"}),
    "validate_json_format": ("detectable_format:json_format", {}),
    "validate_no_commas": ("punctuation:no_comma", {}),
    "validate_paragraphs": (
        "length_constraints:nth_paragraph_first_word",
        {"n": "num_paragraphs", "i": "nth_paragraph"},
    ),
    "validate_placeholders": ("detectable_content:number_placeholders", {"n": "num_placeholders"}),
    "validate_quotation": ("startend:quotation", {}),
    "validate_repeat_prompt": ("combination:repeat_prompt", {"original_prompt": "prompt_to_repeat"}),
    "validate_response_language": ("language:response_language", {}),
    "validate_title": ("detectable_format:title", {}),
    "validate_two_responses": ("combination:two_responses", {}),
    "verify_bullet_points": ("detectable_format:number_bullet_lists", {"n": "num_bullets"}),
    "verify_keywords": ("keywords:existence", {"keyword_list": "keywords"}),
    "verify_postscript": ("detectable_content:postscript", {}),
}
