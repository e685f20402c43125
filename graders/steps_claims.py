"""Finding arithmetic claims in text. One that cannot be read with confidence is left alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from .steps_evaluate import evaluate

_TOKEN = re.compile(
    r"(?P<number>(?:\d{1,3}(?:(?:,|\{,\}|\\,)\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"|(?P<blank>[ \t&]+|\*\*(?!\d)|(?<![\d)])\*\*|\\?\$|[€£]|\\[,;! ]|\\(?:left|right|boxed|quad)(?![a-z])"
    r"|\\(?:text|mathrm)\{(?![^{}]*\b(?:of|or|and|so|then|million|billion|thousand|dozen|remainder|R)\b)[^{}\d=]*\})"
    r"|(?P<stop>\\[()\[\]]|\\\\|<<|>>|</?[a-z]+>|\.{3}|[.,;?\n]|:(?!\d))"
    r"|(?P<sign>\\(?:times|cdot|div|[dt]?frac|approx|%)(?![a-z])|\*\*|(?<=[\w)] )x(?= [$\d(])|(?<=\d)x(?=\d)"
    r"|(?<=% )of\b|[-+*/^%=(){}\[\]\u00d7\u00f7\u2212\u2013\u00b7\u2248])"
    r"|(?P<word>[a-zA-Z']{2,}|(?<= )a(?= [a-z]))|(?P<unknown>\\?[a-zA-Z]+|.)"
)
_SPELLINGS = {
    **dict.fromkeys([r"\times", r"\cdot", "x", "of", "\u00d7", "\u00b7"], "*"),
    **dict.fromkeys([r"\div", "\u00f7"], "÷"),
    **dict.fromkeys(["\u2212", "\u2013"], "-"),
    **dict.fromkeys([r"\frac", r"\dfrac", r"\tfrac"], "frac"),
    **dict.fromkeys([r"\approx", "\u2248"], "~"),
    **{"**": "^", r"\%": "%", "{": "(", "}": ")", "[": "(", "]": ")"},
}
_OPERATORS = {"+", "-", "*", "/", "÷", "^", "frac"}
# Words that carry on a calculation, so that the symbols beside them are only a part of it.
_CALCULATING = re.compile(
    r"(?:of|times|plus|minus|by|than|half|twice|double|triple|mod|modulo|remainder|log|ln|sin|cos|tan|sqrt|squared"
    r"|cubed|million|billion|thousand|hundred|dozens?|percent|[ap]m|base)",
    re.I,
)
_WHOLE_PART = re.compile(r"[^\n=]{0,40}?\b(?:remainder|left over|full|whole|complete|round(?:ed|ing))\b")
_LONGEST_SIDE = 200


@dataclass(frozen=True)
class Claim:
    start: int
    end: int
    key: tuple[str, ...]
    """The same for claims that differ only in notation."""
    operands: frozenset[Fraction | None]
    right: bool
    trivial: bool


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str
    start: int
    end: int


def claims(text: str) -> Iterator[Claim]:
    for before, run, after in _runs(_without_units(_tokens(text))):
        sides: list[list[_Token]] = [[]]
        signs = []
        for token in run:
            if token.text in ("=", "~"):
                sides.append([])
                signs.append(token.text)
            else:
                sides[-1].append(token)
        if not signs:
            continue
        sides[0], sides[-1] = _opening(before, sides[0], text), _ending(sides[-1], after)
        for sign, (left, right) in zip(signs, pairwise(sides), strict=True):
            rounded = bool(right and _WHOLE_PART.match(text, right[-1].end))
            if claim := _check(left, right, sign == "~" or rounded, continues=right is not sides[-1]):
                yield claim


def numbers(text: str) -> set[Fraction | None]:
    return {evaluate([token.text]) for token in _tokens(text) if token.kind == "number"}


def _tokens(text: str) -> list[_Token]:
    found = []
    for match in _TOKEN.finditer(text):
        kind, word = str(match.lastgroup), match[0]
        if kind == "number":
            word = re.sub(r"[^\d.]", "", word)
        if word == "/" and text[match.start() - 1 : match.end() + 1] == " / ":
            word = "÷"  # It binds less tightly than a fraction's bar, as in "3 / 1/2".
        if kind != "blank":
            found.append(_Token(kind, _SPELLINGS.get(word, word) if kind == "sign" else word, *match.span()))
    return found


def _without_units(tokens: list[_Token]) -> list[_Token]:
    """Drops the words in "3 boxes * 4 eggs/box = 12": a few after a number, and before an operator."""
    kept: list[_Token] = []
    index = 0
    while index < len(tokens):
        kept.append(tokens[index])
        index = end = index + 1
        while kept[-1].kind == "number" and end < min(len(tokens) - 1, index + 4):
            token, following = tokens[end], tokens[end + 1]
            is_unit = token.kind == "word" and not _CALCULATING.fullmatch(token.text)
            if not (is_unit or (token.text in "/÷" and following.kind == "word")):
                break
            end += 1
        if index < end and tokens[end].text in {"=", "~", *_OPERATORS} - {"frac"}:
            index = end
    return kept


def _runs(tokens: list[_Token]) -> Iterator[tuple[_Token | None, list[_Token], _Token | None]]:
    """Each stretch of numbers and signs, with the tokens on either side."""
    before, start = None, 0
    for index, token in enumerate([*tokens, None]):
        if token is None or token.kind not in ("number", "sign"):
            yield before, tokens[start:index], token
            before, start = token, index + 1


def _opening(before: _Token | None, side: list[_Token], text: str) -> list[_Token]:
    """The first side of a chain, or nothing if it is the tail of something else, such as 2x + 3."""
    if not 0 < len(side) <= _LONGEST_SIDE:
        return []
    line = text[max(0, side[0].start - 20) : side[0].start].rpartition("\n")[2]
    if side[0].text in "-*" and not line.strip() and text[side[0].end : side[0].end + 1] == " ":
        side = side[1:]  # A bullet.
    elif before and before.kind != "stop":
        if before.kind == "unknown" or _CALCULATING.fullmatch(before.text) or before.end == side[0].start:
            return []
        if side[0].text in _OPERATORS - {"frac"} and not (side[0].text == "-" and text[side[0].end].isdigit()):
            return []
    while side and side[0].text == "(" and _unclosed(side) > 0:
        side = side[1:]
    return [] if side and side[0].text == "+" else side


def _ending(side: list[_Token], after: _Token | None) -> list[_Token]:
    """The last side of a chain, or nothing if it is the head of something else, such as 12x."""
    if len(side) > _LONGEST_SIDE:
        return []
    while side and side[-1].text == ")" and _unclosed(side) < 0:
        side = side[:-1]
    if side and after and after.kind == "word" and side[-1].text in "(/÷":
        return side[:-1]  # As in "12 (eggs)" and "12/hour".
    if after and (after.kind == "unknown" or (after.text != "of" and _CALCULATING.fullmatch(after.text))):
        return []
    # Words may hide the rest of a longer right-hand side.
    return [] if after and after.kind == "word" and _works(side) and side[-2].text != "/" else side


def _unclosed(side: list[_Token]) -> int:
    return sum((token.text == "(") - (token.text == ")") for token in side)


def _works(side: list[_Token]) -> bool:
    """Whether it is a calculation, and not just a number."""
    return sum(token.kind == "number" for token in side) > 1


def _check(left: list[_Token], right: list[_Token], approximate: bool, continues: bool) -> Claim | None:
    if not _works(left) or not right or max(len(left), len(right)) > _LONGEST_SIDE:
        return None
    ours, theirs = [token.text for token in left], [token.text for token in right]
    value, stated = evaluate(ours), evaluate(theirs)
    if value is None or stated is None:
        return None
    readings = [(value, stated)]
    if "%" in ours + theirs:
        # "1/4 * 100 = 25%" and "100% - 20% = 80" use the sign as a label.
        bare = [evaluate([word for word in side if word != "%"]) for side in (ours, theirs)]
        if ("%" in theirs or "*" not in ours) and bare[0] is not None and bare[1] is not None:
            readings.append((bare[0], bare[1]))
        if theirs[-1] == "%":
            readings[0] = (value * 100, stated * 100)
    correct = any(a == b or (not _works(right) and _rounds(a, b, theirs, approximate)) for a, b in readings)
    # In "2 + 3 = 5 * 4 = 20", the sign means "which gives".
    correct = correct or (continues and _works(right) and evaluate(theirs[:1]) == value)
    operands = [evaluate([token.text]) for token in left if token.kind == "number"]
    trivial = ours == theirs or sum(operand not in (0, 1) for operand in operands) < 2
    key = (*sorted(str(evaluate([word]) or word) for word in ours if word not in "()"), "=", str(stated))
    return Claim(left[0].start, right[-1].end, key, frozenset(operands), correct, trivial)


def _rounds(value: Fraction, stated: Fraction, result: list[str], approximate: bool) -> bool:
    """A decimal may be rounded or cut at its last place. A whole number is exact, unless called approximate."""
    places = max(len(word.partition(".")[2]) for word in result)
    return bool(places or approximate or "%" in result) and abs(value - stated) < Fraction(1, 10**places)
