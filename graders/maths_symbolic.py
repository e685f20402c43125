"""The comparisons that need math-verify and SymPy.

Their alarms are off: those work on the main thread only, and cannot stop a long computation in C.
The grader's process is killed at its deadline instead.
"""

import functools
import logging
import re
from fractions import Fraction
from itertools import accumulate
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

from .maths_notation import WORD, inside, items, split

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its alarms are off.

# Its own removal of units reads 3m as 3.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=NormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all", equations=False
    ),
)
# Beyond these, the parser can take minutes over a reply that has fallen into a loop.
_LONGEST, _DEEPEST = 1000, 12
_INVERSES = (sympy.asin, sympy.acos, sympy.atan, sympy.acot)
_SAMPLE_POINTS = [sympy.Rational(top, 97) for top in (-709, -131, -83, -29, 11, 37, 59, 89, 149, 311, 1013)]
_RELATION = r"(<|>|\\le\b|\\ge\b|\\neq?\b|=)"
_RELATIONS = {"<": "<", ">": ">", r"\le": "<=", r"\ge": ">=", r"\ne": "!=", r"\neq": "!=", "=": "=="}


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    depths = accumulate((character in "([{") - (character in ")]}") for character in text)
    if len(text) > _LONGEST or max(depths, default=0) > _DEEPEST:
        return None
    # Words would be read as products of letters, which makes anagrams equal.
    if not text or re.search(r"(?<![\\a-zA-Z{])[a-zA-Z]{5,}", text):
        return None
    text = re.sub(r"^(-?[\d.]+)e([-+]?\d+)$", r"\1\\cdot 10^{\2}", text)
    found = parse(f"\\boxed{{{text}}}", [_LATEX], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _verify(expected: Any, given: Any) -> bool:
    # The default of 6 decimal places makes all small numbers equal.
    return bool(verify(expected, given, float_rounding=30, allow_set_relation_comp=True, timeout_seconds=None))


def equivalent(reference: str, answer: str) -> bool:
    if WORD.fullmatch(reference) or WORD.fullmatch(answer):
        return False
    expected, given = _exact(_parse(reference)), _exact(_parse(answer))
    if expected is None or given is None:
        return False
    return _verify(expected, given) or _same_angle(expected, given)


def _same_angle(expected: Any, given: Any) -> bool:
    """Compares inverse trigonometric formulas by their values, since SymPy knows few of their identities."""
    if not all(isinstance(side, sympy.Expr) and side.has(*_INVERSES) for side in (expected, given)):
        return False
    unknowns = expected.free_symbols | given.free_symbols
    if len(unknowns) != 1:
        return False
    (unknown,) = unknowns
    values = [[side.subs(unknown, point).evalf(30) for side in (expected, given)] for point in _SAMPLE_POINTS]
    real = [(ours, theirs) for ours, theirs in values if ours.is_Float]
    return len(real) >= 3 and all(theirs.is_Float and abs(ours - theirs) < 1e-20 for ours, theirs in real)


def is_graph(equation: str, formula: str) -> bool:
    """Whether the equation says exactly that y is the formula."""
    sides = [_exact(_parse(side)) for side in split(equation, "=")]
    given = _exact(_parse(formula))
    if len(sides) != 2 or not all(isinstance(side, sympy.Expr) for side in (*sides, given)):
        return False
    difference = sides[0] - sides[1]
    y = next((symbol for symbol in difference.free_symbols if symbol.name == "y"), None)
    if y is None:
        return False
    # With any other power of y, the formula would be only one branch of the curve.
    slope = difference.diff(y)
    return bool(slope.is_number and slope != 0 and sympy.expand(difference.subs(y, given)) == 0)


def _exact(value: Any) -> Any:
    """With decimals as fractions, so that 0.1 is one tenth."""
    if not isinstance(value, sympy.Basic | sympy.MatrixBase):
        return None
    return value.xreplace({decimal: sympy.Rational(str(decimal)) for decimal in value.atoms(sympy.Float)})


def number(text: str) -> Fraction | None:
    """The value of a real constant, to 30 digits."""
    value = _parse(text)
    if not isinstance(value, sympy.Expr) or value.is_Matrix or value.free_symbols:
        return None
    value = value.evalf(30)
    return Fraction(str(value)) if value.is_Float and 1e-300 < abs(value) < 1e300 else None


def same_set(reference: str, answer: str) -> bool | None:
    """Whether both describe the same real numbers. None if either describes no such set."""
    if re.fullmatch(r"\w+(?: ?< ?\w+){2,}", reference) and not re.search(r"[<>\d]", answer):
        return split(reference, "<") == items(answer)
    unknowns = [set(re.findall(r"(?<![\\a-zA-Z])[a-df-z](?![a-zA-Z])", text)) for text in (reference, answer)]
    if all(unknowns) and unknowns[0] != unknowns[1] and r"\{" not in reference + answer:
        return None
    expected, given = _real_set(reference), _real_set(answer)
    if expected is None or given is None:
        return None
    return expected == given or _verify(expected, given)


def _real_set(text: str) -> Any:
    text = re.sub(r"^\\?[a-zA-Z]+ ?(?:\\in\b|=(?= ?(?:[(\[]|\\\{)))", "", text).strip()
    if re.fullmatch(r"\\mathbb ?\{?R\}?|(?:all )?real numbers", text, re.I):
        return sympy.Interval(-sympy.oo, sympy.oo)
    for separator, combine in (
        (r"\\cup|,? ?\bor\b", sympy.Union),
        (r"\\setminus|\\backslash|-(?= ?\\\{)", lambda first, *rest: first - sympy.Union(*rest)),
        (r"\\cap|,? ?\band\b", sympy.Intersection),
        (",", lambda *sets: sympy.Intersection(*sets) or sympy.Union(*sets)),
    ):
        if len(parts := split(text, separator)) > 1:
            sets = [_real_set(part) for part in parts]
            return None if any(found is None for found in sets) else combine(*sets)
    if (members := inside(text, r"\{", r"\}")) is not None:
        if builder := re.fullmatch(r"[a-z](?: ?\\in ?\\mathbb ?\{?R\}?)? ?(?:\||:|\\mid)(.+)", members):
            return _real_set(builder[1].strip())
        points = [_constant(member) for member in split(members, ",")]
        return None if None in points else sympy.FiniteSet(*points)
    if text[:1] in "([" and text[-1:] in ")]" and len(ends := split(text[1:-1], ",")) == 2:
        low, high = map(_constant, ends)
        if low is None or high is None or not low < high:
            return None
        return sympy.Interval(low, high, text[0] == "(", text[-1] == ")")
    return _solutions(text)


def _constant(text: str) -> Any:
    value = _exact(_parse(text))
    if not isinstance(value, sympy.Expr) or value.is_Matrix or value.free_symbols:
        return None
    return sympy.expand(value.doit()) if value.is_extended_real else None


def _solutions(text: str) -> Any:
    """The set that a chain of bounds on one unknown allows, such as -1 < x <= 2."""
    pieces = [piece.strip() for piece in re.split(_RELATION, text)]
    unknown = sympy.Dummy(real=True)
    terms = [unknown if re.fullmatch(r"[a-df-zA-Z]|\\(?!pi|infty)[a-z]+", p) else _constant(p) for p in pieces[::2]]
    if len(terms) < 2 or None in terms or terms.count(unknown) != 1:
        return None
    links = zip(terms, terms[1:], pieces[1::2], strict=False)
    return sympy.Intersection(*(sympy.Rel(left, right, _RELATIONS[sign]).as_set() for left, right, sign in links))
