"""Whether two answers, both normalised, say the same."""

import re
from decimal import Decimal
from fractions import Fraction

from .maths_notation import WORD, inside, items, local_number, normalise, plain_number, rational, split
from .maths_unworked import is_unworked
from .phrases import CJK, DOUBT, NEGATION

_FEWEST_DIGITS = 3
_DEGREES, _PERCENT = r"^\circ", r"\%"
_NAME = (
    r"(?:\\(?:angle|triangle|Delta) ?)?(?:[a-zA-Z]|[A-Z]{2,3}|\\(?!pi|sin|cos|tan|log|ln)[a-z]+)"
    r"(?: ?_ ?(?:\w|\{[^=]*?\}))?(?: ?\([\w, ]+\))?"
)
_NAMED = re.compile(rf"({_NAME}|\((?: ?{_NAME} ?,)+ ?{_NAME} ?\)) ?(?:=|\\in\b|\\approx) ?(.+)")
_NUMBERS = r"(?:\\mathbb ?\{?[ZRNQ]\}?|[ZRN]\b)(?: ?[\^_]\{?[+*]\}?)?"
_KIND = r"(?:(?:an?|some|any|all|every|arbitrary|positive) )*(?:integer|real(?: number)?|constant)s?"
_DOMAIN = re.compile(
    rf"(?:,? ?\b(?:for|where|with) |, ?| \()(?:(?:some|any|all|every) )?"
    rf"(?:{_KIND} ([a-zA-Z])|([a-zA-Z]) ?\\in ?{_NUMBERS}|([a-zA-Z]) is {_KIND}|(?<=all )([a-z]))\)?$"
)
_QUALIFIER = re.compile(r"^(?:only|exactly|approximately|about|the|\\approx) ?(?![a-z]{2})| only$", re.I)
_SET_NOTATION = re.compile(r"[<>]|\\(?:le|ge|ne|neq|cup|mid|setminus|mathbb)\b|\\\{.*[|:]")
_SCIENTIFIC = re.compile(r"(-?[\d.]+) ?(?:\\times|\\cdot|\*|x) ?10 ?\^\{ ?(-?\d{1,3}) ?\}")
_OPTION = re.compile(r"(?:\( ?([A-E]) ?\)[.:]?|([A-E])(?:[.:] |\)|$)) ?(.*)")
_ITEM_LABEL = re.compile(rf"(?:^|(?<=[,;] )|(?<=and ))(?:[A-Za-z]{{3,}}(?: [A-Za-z]+){{0,3}}|[{CJK}]+)(?: \d)? ?: ?")
_IN_BASE = re.compile(
    r"\(?(-?[\d.]++|[\dA-F]{2,}+(?=\)? ?_ ?\{1[1-6]))\)? ?(?:_ ?\{? ?\(?|\(?base )(\d+|[a-z]{3,})\)? ?\}?"
)
_BASE_NAMES = {
    name: str(base)
    for base, name in enumerate(("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"), start=2)
}
_VECTOR = re.compile(r"\\begin\{([pb]matrix)\}(.*)\\end\{\1\}")
_FUNCTION = re.compile(r"[a-zA-Z] ?\(([a-z])\) ?=")
# A sentence whose answer is one word: a yes or no, the winner of a game, or a property.
_VERDICT = re.compile(
    r"(Yes|No)[,.] .*|(?!(?:It|There|They|This|That|We|He|She)\b)([A-Z][a-z]+) (?:wins|will|has a winning)\b[^,;.]*"
    r"|The [^,;.]* (?:is|are) ([a-z]{3,})"
)


def same(reference: str, answer: str, rounding: bool) -> bool:
    if not answer:
        return False
    if _spelling(reference) == _spelling(answer):
        return True
    if (verdict := _same_option(reference, answer, rounding)) is not None:
        return verdict
    if _gives_verdict(reference, answer):
        return True
    if ":" not in reference and not re.search(rf"{NEGATION}|{DOUBT}|wrong|incorrect", answer, re.I):
        answer = _ITEM_LABEL.sub("", answer)
    if rational(reference.removesuffix(_PERCENT).strip()) is not None:
        answer = local_number(answer)
    elif "." in answer and plain_number(answer) is not None:
        reference = local_number(reference)
    reference, answer = _with_one_argument(_unpacked(reference), _unpacked(answer))
    reference, answer = _without_domains(_QUALIFIER.sub("", reference), _QUALIFIER.sub("", answer))
    if plain_number(reference) is None and _SET_NOTATION.search(f"{reference} {answer}"):
        from .maths_symbolic import same_set

        if (verdict := same_set(reference, answer)) is not None:
            return verdict
    expected, given = items(reference), items(answer)
    if len(expected) == len(given) == 1:
        return _same_item(expected[0], given[0], rounding)
    is_bare_list = len(expected) == len(split(reference, ",")) > 1
    if is_bare_list and len(given) == 1 and (coordinates := _coordinates(answer)):
        return _same_in_order(expected, coordinates, rounding)
    return _same_list(expected, given, rounding)


def _option(text: str) -> tuple[str | None, str]:
    """The letter and the value of an answer such as "(D) 45". Either may be missing."""
    option = _OPTION.fullmatch(text)
    if not option or re.search(rf"\([A-E]\)|(?:^|[,/] ?|and )[A-E]\b|^[,;=+*/^]|(?:^| ){DOUBT} [A-E]\b", option[3]):
        return None, text
    return option[1] or option[2], option[3]


def _same_option(reference: str, answer: str, rounding: bool) -> bool | None:
    """Whether all the parts that both give agree. None unless one of them is a letter with a value."""
    (our_letter, our_value), (their_letter, their_value) = _option(reference), _option(answer)
    if not (our_letter and our_value) and not (their_letter and their_value):
        return None
    agreed = []
    if our_letter and their_letter:
        agreed.append(our_letter == their_letter and (bool(our_value) or not re.search(DOUBT, their_value)))
    if our_value and their_value:
        agreed.append(same(normalise(our_value), normalise(their_value), rounding))
    return bool(agreed) and all(agreed)


def _gives_verdict(reference: str, answer: str) -> bool:
    verdict = _VERDICT.fullmatch(reference) if answer.isalpha() else None
    if not verdict or (not verdict[1] and re.search(rf"{NEGATION}|\b(?:and|or|if|lose)\b", reference)):
        return False
    return answer.casefold() == "".join(verdict.groups("")).casefold()


def _unpacked(text: str) -> str:
    """Writes "(f(n), g(n)) = (n, 1)" as one equation for each function."""
    sides = split(_DOMAIN.sub("", text), "=") if text.startswith("(") else []
    if len(sides) != 2:
        return text
    names, values = map(_coordinates, sides)
    if not names or len(names) != len(values) or not all(_FUNCTION.fullmatch(f"{name}=") for name in names):
        return text
    return ", ".join(f"{name} = {value}" for name, value in zip(names, values, strict=True))


def _with_one_argument(reference: str, answer: str) -> tuple[str, str]:
    """Gives a function's argument the reference's name, since f(x) = x and f(z) = z are the same function."""
    ours, theirs = _FUNCTION.match(reference), _FUNCTION.match(answer)
    if ours and theirs and not re.search(_variable(ours[1]), answer):
        answer = re.sub(_variable(theirs[1]), ours[1], answer)
    return reference, answer


def _variable(name: str) -> str:
    return rf"(?<![\\a-zA-Z]){name}(?![a-zA-Z])"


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
    ours, theirs = (set(re.findall(_variable("[a-z]"), _value(text))) for text in (reference, answer))
    is_period = r"\pi" in reference and ours | theirs == {"k", "n"}
    if (declared or is_period) and len(ours - theirs) == len(theirs - ours) == 1:
        answer = re.sub(_variable(min(theirs - ours)), min(ours - theirs), answer)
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
    names = [list(map(_name, side)) for side in (expected, given)]
    if named[0] and set(names[0]) == set(names[1]) and len(set(names[0])) == len(expected):
        return _same_in_order(expected, [given[names[1].index(name)] for name in names[0]], rounding)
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
    """The entries of a tuple or of a column vector."""
    vector = _VECTOR.fullmatch(_value(text))
    if vector and "&" not in vector[2]:
        parts = [part.strip() for part in vector[2].split("\\\\") if part.strip()]
    else:
        parts = split(inside(_value(text), "(", ")") or "", ",")
    return parts if len(parts) > 1 else []


def _same_item(reference: str, answer: str, rounding: bool) -> bool:
    if _spelling(reference) == _spelling(answer):
        return True
    names = _name(reference), _name(answer)
    if names[0] and names[1] and names[0] != names[1] and not any("(" in str(name) for name in names):
        return _symbolic(reference, answer)
    if "=" in reference and not names[0]:  # An equation, such as a line's, is the answer itself.
        return _symbolic(reference, answer) if "=" in answer else _is_solved_form(reference, answer)
    if names[0] and "=" in answer and not names[1] and plain_number(_value(reference)) is None:
        return _symbolic(reference, answer)
    forms = split(_value(reference), r"=|\\approx")
    # Of "a = b", b is the result. Of "a \approx b", a is.
    result = split(split(_value(answer), "=")[-1], r"\\approx")[0]
    return any(_same_value(normalise(form), normalise(result), rounding) for form in forms)


def _is_solved_form(equation: str, answer: str) -> bool:
    """Whether a formula is the y of a curve's equation, or the value of both sides of an identity."""
    if not re.search(_variable("[a-z]"), answer):
        return False
    if re.search(_variable("y"), equation) and not re.search(_variable("y"), answer):
        from .maths_symbolic import is_graph

        return is_graph(equation, answer)
    # A side that is only copied shows no work.
    sides = [side.replace(":", r"\div ") for side in split(equation, "=")]
    is_copied = _spelling(sides[0]) == _spelling(answer)
    return not is_copied and all(_symbolic(side, answer) for side in sides)


def _same_in_base(reference: str, answer: str) -> bool | None:
    """None unless one of them names its base, which math-verify would drop. The other may leave it out."""
    ours, theirs = (_IN_BASE.fullmatch(inside(text, "{", "}") or text) for text in (reference, answer))
    if not ours and not theirs:
        return None
    if ours and theirs and _BASE_NAMES.get(ours[2], ours[2]) != _BASE_NAMES.get(theirs[2], theirs[2]):
        return False
    our_digits, their_digits = ours[1] if ours else reference, theirs[1] if theirs else answer
    return our_digits.upper().lstrip("0") == their_digits.upper().lstrip("0")


def _same_value(reference: str, answer: str, rounding: bool) -> bool:
    if _spelling(reference) == _spelling(answer):
        return bool(answer)
    if (verdict := _same_in_base(reference, answer)) is not None:
        return verdict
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
    if (plain := plain_number(reference)) is not None and is_unworked(answer, plain.denominator == 1 and scale == 1):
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
