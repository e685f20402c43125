"""Telling a closed form, such as 2^{10}, from a sum that is still to be done, such as 17 * 4."""

import re
from math import isqrt

from .maths_notation import plain_number, rational, split

_OPERATOR = r"(?:[-+*/]|\\(?:times|cdot|div))"
# Operations that change nothing, or give 0 or 1, and so only make a sum look like a closed form.
_IDLE = re.compile(
    r"\^ ?\{[01]\}|(?<![\d.])(?:(?:[01]|\(-?1\)) ?\^|[012] ?!)|\\sqrt ?(?:\[\d+\])?\{[01]\}"
    r"|\\binom ?(?:\{\d+\}\{[01]\}|\{(\d+)\}\{\1\})|\\(?:sin|cos|tan|exp) ?[({]?0(?![.\d])"
    r"|\\(?:ln|log) ?[({]?[1e](?![.\d])"
)
_PLAIN_SUM = re.compile(rf"(?<![\d.])\d+(?: ?{_OPERATOR} ?|\)\(| ?\()\d+(?![\d.]| ?[\^!]| ?\\(?:sqrt|pi))")
_POWER = re.compile(r"(\d{1,6})(?: ?\^\{\d+\})?")


def is_unworked(answer: str, whole: bool) -> bool:
    """Whether it is no number, or a sum still to be done: repeating "17 * 4" must not pass for 68."""
    if plain_number(answer) is not None:
        return False
    if rational(answer) is not None:
        return whole
    operations = answer.replace(r"\frac", "") if whole else answer
    if _IDLE.search(answer) or not re.search(r"[\^!]|\\(?!times|cdot|div)[a-z]", operations):
        return True
    if not whole or _is_factorised(answer):
        return False
    # A lone 1, as in 2 * 3^{10} - 1, belongs to the closed form.
    plain_terms = [term for term in split(answer, _OPERATOR) if term != "1" and _is_plain(term.strip("()"))]
    return len(plain_terms) > 1 or bool(_PLAIN_SUM.search(re.sub(r"\^\{[^{}]*\}", "^", answer)))


def _is_plain(term: str) -> bool:
    """Whether it is a number, or one disguised as the root of its square."""
    root = re.fullmatch(r"\\sqrt ?\{(\d{1,30})\}", term)
    return isqrt(int(root[1])) ** 2 == int(root[1]) if root else plain_number(term) is not None


def _is_factorised(answer: str) -> bool:
    """Whether it is a product of powers of different primes."""
    factors = [_POWER.fullmatch(factor) for factor in split(answer, r"\*|\\times|\\cdot")]
    bases = {int(factor[1]) for factor in factors if factor}
    return len(bases) == len(factors) and all(map(_is_prime, bases))


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, isqrt(number) + 1))
