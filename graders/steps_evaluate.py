"""Exact arithmetic on a list of tokens, with a bound on the size of every number."""

from collections import deque
from fractions import Fraction

_MOST_BITS = 2000
_LONGEST_NUMBER = 100


class _Unreadable(Exception):
    """The tokens are not arithmetic, or would cost too much to work out."""


def evaluate(words: list[str]) -> Fraction | None:
    """The value, or None if it has none that is cheap to find."""
    rest = deque([*words, ""])
    try:
        value = _sum(rest)
    except (_Unreadable, ZeroDivisionError, RecursionError):
        return None
    return value if len(rest) == 1 else None


def _sum(rest: deque[str]) -> Fraction:
    value = _product(rest)
    while rest[0] in ("+", "-"):
        value = _bounded(value + (1 if rest.popleft() == "+" else -1) * _product(rest))
    return value


def _product(rest: deque[str]) -> Fraction:
    value = _signed(rest)
    while rest[0] in ("*", "/", "÷", "("):
        sign = "*" if rest[0] == "(" else rest.popleft()
        operand = _signed(rest)
        if sign == "÷" and rest[0] == "/":  # "6 ÷ 1/2" divides by a half.
            rest.popleft()
            operand /= _signed(rest)
        value = _bounded(value * operand if sign == "*" else value / operand)
    return value


def _signed(rest: deque[str]) -> Fraction:
    if rest[0] in ("+", "-"):
        return (1 if rest.popleft() == "+" else -1) * _signed(rest)
    value = _atom(rest)
    if rest[0] == "%":
        rest.popleft()
        value /= 100
    if rest[0] != "^":
        return value
    rest.popleft()
    exponent = _signed(rest)
    if exponent.denominator != 1 or _bits(value) * abs(exponent) > _MOST_BITS:
        raise _Unreadable
    return value**exponent.numerator


def _atom(rest: deque[str]) -> Fraction:
    word = rest.popleft()
    if word == "frac":
        return _atom(rest) / _atom(rest)
    if word == "(":
        value = _sum(rest)
        if rest.popleft() != ")":
            raise _Unreadable
        return value
    if not word[-1:].isdecimal() or len(word) > _LONGEST_NUMBER:
        raise _Unreadable
    if rest[0] == "frac":  # A mixed number.
        return Fraction(word) + _atom(rest)
    if rest[0].isdecimal() and rest[1] == "/":
        top = _atom(rest)
        rest.popleft()
        return Fraction(word) + top / _atom(rest)
    return Fraction(word)


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _bounded(value: Fraction) -> Fraction:
    if _bits(value) > _MOST_BITS:
        raise _Unreadable
    return value
