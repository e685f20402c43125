"""Graders that compare the reply's text with a reference."""

import re
import unicodedata
from collections import Counter

import rl

from .choices import choice
from .phrases import CJK, DOUBT, TAGGED
from .references import first_reference, literal_references, references, right_reply

__all__ = ["choice", "exact", "f1"]

_STOPS = ".!\u3002\u0964\u06d4"
_QUOTES = " \"'`*\u2018\u2019\u201c\u201d\u201e«»「」『』《》〈〉【】"
# Thai, Lao, Burmese and Khmer have no spaces between words either.
_UNSPACED = rf"[{CJK}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]"
_TOKEN = re.compile(rf"{_UNSPACED}|(?:(?!{_UNSPACED})\S)+")
_IDLE_SPACE = re.compile(rf"(?<={_UNSPACED}) | (?={_UNSPACED})")
_SECOND_GUESS = re.compile(rf"</answer>\W*{DOUBT}", re.I)


def _answers(reply: str) -> list[str]:
    """What the reply's answer tags hold, or else all of it. Nothing if it goes on to another guess."""
    tagged = TAGGED.findall(reply)
    if not tagged:
        return [reply]
    is_cut_off = reply.rfind("<answer>") > reply.rfind("</answer>")
    return [] if is_cut_off or _SECOND_GUESS.search(reply) else tagged


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    text = _IDLE_SPACE.sub("", text)
    return text.rstrip(_STOPS + _QUOTES).lstrip(_QUOTES) or text


@rl.grader
@right_reply(first_reference)
def exact(episode: rl.Episode, *, column: str = "answer", strict: bool = False) -> float:
    """1 if the reply is the reference. Unless `strict`: but for answer tags, case, spacing, quotes and a final stop."""
    reply, accepted = episode.completion, literal_references(episode.task, column)
    if strict:
        return float(reply.strip() in map(str.strip, accepted))
    wanted = set(map(_plain, accepted))
    said = set(map(_plain, _answers(reply)))
    return float(_plain(reply) in wanted or (bool(said) and said <= wanted))


def _words(text: str) -> Counter[str]:
    kept = (c for c in unicodedata.normalize("NFKC", text).casefold() if not unicodedata.category(c).startswith("P"))
    words = Counter(_TOKEN.findall("".join(kept)))
    return Counter({word: count for word, count in words.items() if word not in ("a", "an", "the")}) or words


def _overlap(said: Counter[str], wanted: Counter[str]) -> float:
    return 2 * (said & wanted).total() / max(1, said.total() + wanted.total())


@rl.grader
@right_reply(first_reference)
def f1(episode: rl.Episode, *, column: str = "answer") -> float:
    """The best overlap of words with a reference, without case, punctuation or articles, as in SQuAD."""
    accepted = [_words(text) for text in references(episode.task, column)]
    answers = map(_words, _answers(episode.completion))
    # The worst of several answers counts, so that guessing again never pays.
    return min((max(_overlap(said, wanted) for wanted in accepted) for said in answers), default=0.0)
