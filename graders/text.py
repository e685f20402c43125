"""Graders that compare the reply's text with a reference."""

import re
import string
import unicodedata
from collections import Counter

import rl


def references(episode: rl.Episode, column: str) -> list[str]:
    """The accepted answers: the column's value, or each item if it is a list."""
    value = episode.task.data[column]
    if isinstance(value, dict) and "text" in value:  # SQuAD's form.
        value = value["text"]
    found = [str(item) for item in (value if isinstance(value, list) else [value]) if item is not None]
    if not (found := [text for text in found if text.strip()]):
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


_STATED = re.compile(
    r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>([^<]*)|\banswer\b\W{0,2}(?:\s*is\s*:?|:)\s*(.*)", re.I
)
# "A" and "I" before a word are English, and not options.
_LETTER = re.compile(r"(?<![\w'])(?![AI] (?!or\b|and\b|is\b|because\b)[a-z])[A-Z](?![\w'])")


def _offered(text: str, options: dict[str, str]) -> set[str]:
    plain = _plain(re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", text)).strip("()[]")
    if named := {letter for letter, option in options.items() if _plain(option) == plain}:
        return named
    for letter, option in options.items():  # "B. Vitamin C" offers B alone.
        text = re.sub(rf"(?<=\b{letter})\W{{1,4}}{re.escape(option)}", " ", text) if option else text
    return ({plain.upper()} if len(plain) == 1 else set(_LETTER.findall(text))) & options.keys()


def _chosen(reply: str, options: dict[str, str]) -> set[str]:
    """Every letter in the reply's statements of its answer, or without those, anywhere in it."""
    statements = ["".join(parts) for parts in _STATED.findall(reply)]
    return {letter for text in statements for letter in _offered(text, options)} or _offered(reply, options)


def _right_letter(right: str, texts: list[str], labels: list[str]) -> str:
    if right in labels:
        return string.ascii_uppercase[labels.index(right)]
    if re.fullmatch(r"\(?[A-Z]\)?", right) or (re.fullmatch(r"\(?[a-z]\)?", right) and right not in texts):
        return right.strip("()").upper()
    places = {index for index, text in enumerate(texts) if text == right}
    places |= {int(right)} if right.isdigit() and int(right) < (len(texts) or 26) else set()
    if len(places) != 1:
        cause = "could be an index or a choice" if places else "is no letter, index or choice"
        raise rl.UserError(f"its answer {right!r} {cause}. Give the letter instead")
    return string.ascii_uppercase[places.pop()]


@rl.grader
def choice(episode: rl.Episode, *, column: str = "answer", choices: str = "choices") -> float:
    """1 if the reply picks the right letter and no other. The reference is a letter, a choice, or an index from 0."""
    listed = episode.task.data.get(choices) or []
    listed = listed if isinstance(listed, dict) else {"text": listed}
    texts, labels = ([str(item) for item in listed.get(key, ())] for key in ("text", "label"))
    right = _right_letter(references(episode, column)[0].strip(), texts, labels)
    options = dict(zip(string.ascii_uppercase, texts or [""] * 26, strict=False))
    if right not in options:
        raise rl.UserError(f"its answer is {right}, but it has only {len(options)} choices")
    return float(_chosen(episode.completion.strip(), {k: v or "\0" for k, v in options.items()}) == {right})
