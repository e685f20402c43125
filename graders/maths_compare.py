"""Whether two answers, both normalised, say the same."""

import re
from decimal import Decimal
from fractions import Fraction

from .maths_notation import WORD, inside, items, normalise, plain_number, rational, split

_FEWEST_DIGITS = 3
_DEGREES, _PERCENT = r"^\circ", r"\%"
_NAME = (
    r"(?:\\(?:angle|triangle|Delta) ?)?(?:[a-zA-Z]|[A-Z]{2,3}|\\(?!pi|sin|cos|tan|log|ln)[a-z]+)"
    r"(?: ?_ ?(?:\w|\{[^=]*?\}))?(?: ?\([\w, ]+\))?"
)
_NAMED = re.compile(rf"({_NAME}|\((?: ?{_NAME} ?,)+ ?{_NAME} ?\)) ?(?:=|\\in\b|\\approx) ?(.+)")
_NUMBERS = r"(?:\\mathbb ?\{?[ZRNQ]\}?|[ZRN]\b)(?: ?[\^_]\{?[+*]\}?)?"
_KIND = r"(?:(?:an?|some|any|all|every|arbitrary) )*(?:integer|real(?: number)?|constant)s?"
_DOMAIN = re.compile(
    rf"(?:,? ?\b(?:for|where|with) |, ?| \()(?:(?:some|any|all|every) )?"
    rf"(?:{_KIND} ([a-zA-Z])|([a-zA-Z]) ?\\in ?{_NUMBERS}|([a-zA-Z]) is {_KIND}|(?<=all )([a-z]))\)?$"
)
_QUALIFIER = re.compile(r"^(?:only|exactly|approximately|about|the|\\approx) ?(?![a-z]{2})| only$", re.I)
_SET_NOTATION = re.compile(r"[<>]|\\(?:le|ge|ne|neq|cup|mid|setminus|mathbb)\b|\\\{.*[|:]")
_SCIENTIFIC = re.compile(r"(-?[\d.]+) ?(?:\\times|\\cdot|\*|x) ?10 ?\^\{ ?(-?\d{1,3}) ?\}")


def same(reference: str, answer: str, rounding: bool) -> bool:
    if not answer:
        return False
    if _spelling(reference) == _spelling(answer):
        return True
    reference, answer = _without_domains(_QUALIFIER.sub("", reference), _QUALIFIER.sub("", answer))
    if plain_number(reference) is None and _SET_NOTATION.search(f"{reference} {answer}"):
        from .maths_symbolic import same_set

        if (verdict := same_set(reference, answer)) is not None:
            return verdict
    expected, given = items(reference), items(answer)
    if len(expected) == len(given) == 1:
        return _same_item(expected[0], given[0], rounding)
    return _same_list(expected, given, rounding)


def _spelling(text: str) -> str:
    """Case matters in a formula, but not in words or in the letter of a choice."""
    if choice := re.fullmatch(r"\(? ?([a-zA-Z]) ?\)?", text):
        return choice[1].casefold()
    text = text.casefold() if WORD.search(text) or text.isalpha() else text
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _without_domains(reference: str, answer: str) -> tuple[str, str]:
    """Drops "for some integer k", and gives the parameter one name on both sides."""
    declared = any(_DOMAIN.search(text) for text in (reference, answer))
    reference, answer = _DOMAIN.sub("", reference), _DOMAIN.sub("", answer)
    ours, theirs = (set(re.findall(r"(?<![\\a-zA-Z])[a-z](?![a-zA-Z])", _value(text))) for text in (reference, answer))
    is_period = r"\pi" in reference and ours | theirs == {"k", "n"}
    if (declared or is_period) and len(ours - theirs) == len(theirs - ours) == 1:
        answer = re.sub(rf"(?<![\\a-zA-Z]){min(theirs - ours)}(?![a-zA-Z])", min(ours - theirs), answer)
    return reference, answer


def _name(text: str) -> str | None:
    named = _NAMED.fullmatch(text)
    return re.sub(r"[ {}]", "", named[1]) if named else None


def _value(text: str) -> str:
    named = _NAMED.fullmatch(text)
    return named[2] if named else text


def _same_list(expected: list[str], given: list[str], rounding: bool) -> bool:
    """In any order, unless only their order says which value belongs to which unknown."""
    named = [len(set(map(_name, side)) - {None}) > 1 for side in (expected, given)]
    if named[0] != named[1]:
        expected, given = (_coordinates(side[0]) or side if len(side) == 1 else side for side in (expected, given))
        return _same_in_order(expected, given, rounding)
    if len(expected) != len(given):
        return False
    left = list(given)
    for item in expected:
        left.sort(key=lambda other: other != item)
        match = next((other for other in left if _same_item(item, other, rounding)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def _same_in_order(expected: list[str], given: list[str], rounding: bool) -> bool:
    pairs = zip(expected, given, strict=False)
    return len(expected) == len(given) and all(_same_item(normalise(a), normalise(b), rounding) for a, b in pairs)


def _coordinates(text: str) -> list[str]:
    parts = split(inside(_value(text), "(", ")") or "", ",")
    return parts if len(parts) > 1 else []


def _same_item(reference: str, answer: str, rounding: bool) -> bool:
    if _spelling(reference) == _spelling(answer):
        return True
    names = _name(reference), _name(answer)
    if names[0] and names[1] and names[0] != names[1] and not any("(" in str(name) for name in names):
        return _symbolic(reference, answer)
    if "=" in reference and not names[0]:  # An equation, such as a line's, is the answer itself.
        return "=" in answer and _symbolic(reference, answer)
    if names[0] and "=" in answer and not names[1] and plain_number(_value(reference)) is None:
        return _symbolic(reference, answer)
    forms = split(_value(reference), r"=|\\approx")
    # Of "a = b", b is the result. Of "a \approx b", a is.
    result = split(split(_value(answer), "=")[-1], r"\\approx")[0]
    return any(_same_value(normalise(form), normalise(result), rounding) for form in forms)


def _same_value(reference: str, answer: str, rounding: bool) -> bool:
    if _spelling(reference) == _spelling(answer):
        return bool(answer)
    if (ours := _coordinates(reference)) and (theirs := _coordinates(answer)):
        return _same_in_order(ours, theirs, rounding)
    if (_DEGREES in reference) != (_DEGREES in answer) and r"\pi" in reference + answer:
        reference, answer = (text.replace(_DEGREES, r"\cdot\frac{\pi}{180}") for text in (reference, answer))
    elif not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", reference + answer):
        reference, answer = (text.replace(_DEGREES, "").strip() for text in (reference, answer))
    ours, theirs = split(reference, ":"), split(answer, ":")
    if len(ours) > 1 and len(theirs) > 1:
        return _same_in_order(ours, theirs, rounding)
    reference, answer = (rf"\frac{{{p[0]}}}{{{p[1]}}}" if len(p) == 2 else ":".join(p) for p in (ours, theirs))
    percents = reference.endswith(_PERCENT), answer.endswith(_PERCENT)
    reference, answer = (_SCIENTIFIC.sub(r"\1e\2", t) if _SCIENTIFIC.fullmatch(t) else t for t in (reference, answer))
    reference, answer = (text.removesuffix(_PERCENT).strip() for text in (reference, answer))
    # 25% is written for both 25 and 0.25.
    scales = {Fraction(1), Fraction(100) ** (percents[0] - percents[1])}
    return any(_same_number(reference, answer, scale, rounding) for scale in scales)


def _same_number(reference: str, answer: str, scale: Fraction, rounding: bool) -> bool:
    """Whether the reference is `scale` times the answer."""
    expected, given = rational(reference), rational(answer)
    if (plain := plain_number(reference)) is not None and _is_unworked(answer, plain.denominator == 1 and scale == 1):
        return False
    if expected is None or given is None:
        if scale == 1 and _symbolic(reference, answer):
            return True
        from .maths_symbolic import number

        expected, given = number(reference), number(answer)
        if expected is None or given is None:
            return False
    elif expected == given * scale:
        return True
    return rounding and (_rounds_to(given * scale, reference) or _rounds_to(expected / scale, answer))


def _is_unworked(answer: str, whole: bool) -> bool:
    """Whether it is no number, or a sum still to be done: repeating "17 * 4" must not pass for 68."""
    if plain_number(answer) is not None:
        return False
    if rational(answer) is not None:
        return whole
    answer = re.sub(r"\^\{1\}|\\frac" if whole else r"\^\{1\}", "", answer)
    return not re.search(r"[\^!]|\\(?!times|cdot|div)[a-z]", answer)


def _rounds_to(value: Fraction, text: str) -> bool:
    """Whether `text` is `value`, rounded to a decimal with enough digits. An integer is taken as exact."""
    if "." not in text or (written := plain_number(text)) is None:
        return False
    _, digits, exponent = Decimal(text.replace(",", "")).as_tuple()
    if len(digits) < _FEWEST_DIGITS or written.denominator == 1:
        return False
    return abs(value - written) <= Fraction(10) ** int(exponent) / 2


def _symbolic(reference: str, answer: str) -> bool:
    # SymPy takes seconds to import, and plain numbers never need it.
    from .maths_symbolic import equivalent

    return equivalent(reference, answer)
