"""Graders that compare the reply's text with a reference."""

import re
import string
import unicodedata
from collections import Counter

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


def _words(text: str) -> Counter[str]:
    kept = (c for c in unicodedata.normalize("NFKC", text).casefold() if not unicodedata.category(c).startswith("P"))
    words = Counter("".join(kept).split())
    return Counter({word: count for word, count in words.items() if word not in ("a", "an", "the")}) or words


@rl.grader
def f1(episode: rl.Episode, *, column: str = "answer") -> float:
    """The best overlap of words with a reference, without case, punctuation or articles, as in SQuAD."""
    said = _words(episode.completion)
    wanted = map(_words, references(episode, column))
    return max(2 * (said & words).total() / max(1, said.total() + words.total()) for words in wanted)


_LETTER = r"[\s*_$]*(?:\\text(?:bf)?\{)?[(\[]?([A-Z])(?![\w'])"
_STATED = re.compile(rf"(?:\\boxed\{{|<answer>|(?i:\b(?:answer|choice|option)\W{{0,2}}(?:\s*is\s*:?|:))){_LETTER}")
_OPENING = re.compile(rf"{_LETTER}[*_$]*(?:[.):\]]|\s*$)")
_ALTERNATIVE = re.compile(rf"[)\]}}*.]*\s*(?:,|/|\n|(?:,\s*)?(?i:or|and)\b){_LETTER}(?! [a-z])")


def _chosen(reply: str, choices: list[str]) -> set[str]:
    """Every letter that the reply offers as its answer."""
    matches = list(_STATED.finditer(reply)) or [m for line in reply.splitlines() if (m := _OPENING.match(line))]
    if not matches and (match := re.match(rf"{_LETTER}(?={_ALTERNATIVE.pattern})", reply)):
        matches = [match]
    others = (_ALTERNATIVE.match(match.string, match.end(1)) for match in matches)
    if letters := {match[1] for match in (*matches, *others) if match}:
        return letters
    plain = _plain(reply)
    named = {letter for letter, text in zip(string.ascii_uppercase, choices, strict=False) if _plain(text) == plain}
    return named or ({plain.strip("()").upper()} if len(plain.strip("()")) == 1 else set())


@rl.grader
def choice(episode: rl.Episode, *, column: str = "answer", choices: str = "choices") -> float:
    """1 if the reply picks the right letter and no other. The reference is a letter, a choice, or an index from 0."""
    listed = episode.task.data.get(choices) or []
    texts = [str(text) for text in (listed["text"] if isinstance(listed, dict) else listed)]
    value, right = episode.task.data[column], references(episode, column)[0].strip()
    if right in texts and not isinstance(value, int) and not (len(right) == 1 and right.isupper()):
        right = string.ascii_uppercase[texts.index(right)]
    elif right.isdigit() and int(right) < (len(texts) or 26):
        right = string.ascii_uppercase[int(right)]
    if not re.fullmatch(r"\(?[A-Za-z]\)?", right):
        raise rl.UserError(f"its column {column!r} is {right!r}, which is no letter, index, or one of {choices!r}")
    return float(_chosen(episode.completion.strip(), texts) == {right.strip("()").upper()})
