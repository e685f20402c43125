"""IFEval's 25 instruction types. Each check takes the reply, and then the row's arguments by their published names."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, NonNegativeInt, PositiveInt, StringConstraints

Relation = Literal["less than", "at least"]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

_ABBREVIATION = re.compile(r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|Jr|Sr|Inc|Ltd|vs|[A-HJ-Z])|\b\w\.\w|^\W*\d+)\.$")


@functools.cache
def _detectors() -> Any:
    from langdetect import detector_factory

    factory = detector_factory.DetectorFactory()
    # Its sampling is seeded, and its profiles are put in order, so that every machine gives one verdict.
    profiles = sorted(Path(detector_factory.PROFILES_DIRECTORY).iterdir())
    factory.load_json_profile([path.read_text(encoding="utf-8") for path in profiles])
    factory.set_seed(0)
    return factory


def _known_language(code: str) -> str:
    known = sorted({name.partition("-")[0] for name in _detectors().get_lang_list()})
    if code.partition("-")[0] not in known:
        raise ValueError(f"{code!r} cannot be detected. Choose from: {', '.join(known)}")
    return code


def _is_in(reply: str, language: Annotated[Text, AfterValidator(_known_language)]) -> bool:
    from langdetect import LangDetectException

    detector = _detectors().create()
    detector.append(reply)
    try:
        found = detector.detect()
    except LangDetectException:  # Text without letters is in no language.
        return False
    return language in (found, found.partition("-")[0])


def _holds(count: int, relation: Relation, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


def _has_keywords(reply: str, keywords: list[Text]) -> bool:
    return all(keyword.lower() in reply.lower() for keyword in keywords)


def _keyword_frequency(reply: str, keyword: Text, relation: Relation, frequency: NonNegativeInt) -> bool:
    return _holds(reply.lower().count(keyword.lower()), relation, frequency)


def _avoids_words(reply: str, forbidden_words: list[Text]) -> bool:
    return not any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", reply, re.I) for word in forbidden_words)


def _letter_frequency(reply: str, letter: Text, let_relation: Relation, let_frequency: NonNegativeInt) -> bool:
    return _keyword_frequency(reply, letter, let_relation, let_frequency)


def _sentence_count(reply: str, relation: Relation, num_sentences: NonNegativeInt) -> bool:
    return _holds(count_sentences(reply), relation, num_sentences)


def count_sentences(reply: str) -> int:
    count, start = 0, 0
    for end in re.finditer(r"""[.!?]["'”)\]*]*(?=\s|$)""", reply):
        piece = reply[max(start, end.end() - 200) : end.end()]
        if not _ABBREVIATION.search(piece.rpartition("\n")[2]):
            count += any(character.isalnum() for character in piece)
            start = end.end()
    return count + any(character.isalnum() for character in reply[start:])


def _word_count(reply: str, relation: Relation, num_words: NonNegativeInt) -> bool:
    return _holds(len(re.findall(r"\w+", reply)), relation, num_words)


def _divided(reply: str, divider: str) -> list[str]:
    """The parts between dividers. There are none if one in the middle is empty."""
    parts = [part.strip() for part in reply.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else []


def _paragraph_count(reply: str, num_paragraphs: PositiveInt) -> bool:
    return len(_divided(reply, "***")) == num_paragraphs


def _paragraph_opens(reply: str, num_paragraphs: PositiveInt, nth_paragraph: PositiveInt, first_word: Text) -> bool:
    paragraphs = [part.strip() for part in reply.split("\n\n") if part.strip()]
    if not nth_paragraph <= len(paragraphs) == num_paragraphs:
        return False
    opening = re.split(r"""[\s.,?!'"]""", paragraphs[nth_paragraph - 1].lstrip("'\""), maxsplit=1)[0]
    return opening.lower() == first_word.lower()


def _placeholders(reply: str, num_placeholders: NonNegativeInt) -> bool:
    return len(re.findall(r"\[[^\[\]\n]*\]", reply)) >= num_placeholders


def _postscript(reply: str, postscript_marker: Text) -> bool:
    marker = re.sub(r"\\\.(?=.)", r"\\. ?", re.escape(postscript_marker))
    return bool(re.search(rf"(?<!\w){marker}", reply, re.I))


def _bullets(reply: str, num_bullets: NonNegativeInt) -> bool:
    return sum(bool(re.match(r"-|\*[^*]", line.lstrip())) for line in reply.splitlines()) == num_bullets


def _fixed_answer(reply: str) -> bool:
    return len(set(re.findall(r"My answer is (yes|no|maybe)\.", reply))) == 1


def _highlights(reply: str, num_highlights: NonNegativeInt) -> bool:
    marked = re.findall(r"\*([^\n*]*)\*", reply) + re.findall(r"\*\*([^\n*]*)\*\*", reply)
    return sum(bool(text.strip()) for text in marked) >= num_highlights


def _sections(reply: str, section_spliter: Text, num_sections: NonNegativeInt) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter)}\s?\d+", reply)) >= num_sections


def _is_json(reply: str) -> bool:
    try:
        json.loads(re.sub(r"^```(?:json)?|```$", "", reply.strip(), flags=re.I))
    except (ValueError, RecursionError):
        return False
    return True


def _title(reply: str) -> bool:
    return any(title.strip() for title in re.findall(r"<<([^\n<>]+)>>", reply))


def _two_responses(reply: str) -> bool:
    parts = _divided(reply, "******")
    return len(parts) == 2 and parts[0] != parts[1]


def _repeats_prompt(reply: str, prompt_to_repeat: Text) -> bool:
    return reply.strip().lower().startswith(prompt_to_repeat.lower())


def _ends_with(reply: str, end_phrase: Text) -> bool:
    return reply.strip().strip('"').lower().endswith(end_phrase.lower())


def _is_quoted(reply: str) -> bool:
    return bool(re.fullmatch(r'".*"', reply.strip(), re.S))


def _capital_words(reply: str, capital_relation: Relation, capital_frequency: NonNegativeInt) -> bool:
    words = re.findall(r"\w+(?:[-.]\w+|'(?:T|S|RE|VE|LL|M|D)\b)*", reply)
    return _holds(sum(word.isupper() for word in words), capital_relation, capital_frequency)


def _all_capitals(reply: str) -> bool:
    # The detector skips most of a word in capitals.
    return reply.isupper() and _is_in(reply.lower(), "en")


def _all_lowercase(reply: str) -> bool:
    return reply.islower() and _is_in(reply, "en")


def _no_comma(reply: str) -> bool:
    return "," not in reply


CHECKS: dict[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": _capital_words,
    "change_case:english_capital": _all_capitals,
    "change_case:english_lowercase": _all_lowercase,
    "combination:repeat_prompt": _repeats_prompt,
    "combination:two_responses": _two_responses,
    "detectable_content:number_placeholders": _placeholders,
    "detectable_content:postscript": _postscript,
    "detectable_format:constrained_response": _fixed_answer,
    "detectable_format:json_format": _is_json,
    "detectable_format:multiple_sections": _sections,
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:number_highlighted_sections": _highlights,
    "detectable_format:title": _title,
    "keywords:existence": _has_keywords,
    "keywords:forbidden_words": _avoids_words,
    "keywords:frequency": _keyword_frequency,
    "keywords:letter_frequency": _letter_frequency,
    "language:response_language": _is_in,
    "length_constraints:nth_paragraph_first_word": _paragraph_opens,
    "length_constraints:number_paragraphs": _paragraph_count,
    "length_constraints:number_sentences": _sentence_count,
    "length_constraints:number_words": _word_count,
    "punctuation:no_comma": _no_comma,
    "startend:end_checker": _ends_with,
    "startend:quotation": _is_quoted,
}
