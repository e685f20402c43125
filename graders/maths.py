"""Grading a mathematical answer."""

import re
from decimal import Decimal

import rl

from .text import references

_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")


@rl.grader
def math(episode: rl.Episode, *, column: str = "answer") -> float:
    """1 if the reply's boxed answer, or else its last number, equals the reference."""
    from math_verify import parse, verify

    reply = episode.completion
    for reference in references(episode, column):
        reference = reference.rpartition("####")[2].strip()
        if _NUMBER.fullmatch(reference) and "\\boxed" not in reply:
            numbers = _NUMBER.findall(reply)
            if numbers and Decimal(numbers[-1].replace(",", "")) == Decimal(reference.replace(",", "")):
                return 1.0
        elif verify(parse(f"\\boxed{{{reference}}}"), parse(reply)):
            return 1.0
    return 0.0
