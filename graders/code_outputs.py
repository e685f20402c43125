"""Comparing what a program printed with what a case expects."""

import re
from dataclasses import dataclass

_NUMBER = re.compile(rb"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_INTEGER = re.compile(rb"[-+]?\d+")
_LONG_DECIMAL = re.compile(rb"-?\d+\.(\d{6,})")
_ERROR_WORD = re.compile(
    r"error|toleran|precis|accura|absolute|relative|误差|精度|誤差|(?:differ|within)\b.*\b(?:jury|correct|actual|expected)"
    r"|\banswers? (?:within|differs?)|\baccepted",
    re.I,
)
_SENTENCE_END = re.compile(r"\.\s|\n\n|\u3002")
_SMALL_NUMBER = re.compile(
    r"(?:10\s*(?:\^|\*\*|<sup>)?[\s{(]*|(?<![\d.])(?P<factor>\d)(?:\.0)?e)[-\u2212\u2013]\s*(?P<power>\d\d?)(?!\d)"
    r"|(?<![\d.])(?P<decimal>0\.0+[15])(?!\d)",
    re.I,
)
_ANY_CASE = re.compile(r"\bin any (letter )?case\b(?!,)|case[- ]insensitive", re.I)
_DEFAULT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Leeway:
    """What a problem's statement allows."""

    tolerance: float | None
    is_relative: bool
    any_case: bool

    @classmethod
    def of(cls, statement: str) -> "Leeway":
        bounds = []
        sentences = filter(_ERROR_WORD.search, _SENTENCE_END.split(statement))
        for match in (match for sentence in sentences for match in _SMALL_NUMBER.finditer(sentence)):
            is_range = re.fullmatch(r"10\s*[-\u2013]\s*\d\d", match[0])  # As in "within 10-20 moves".
            if not is_range:
                bounds.append(float(match["decimal"] or f"{match['factor'] or 1}e-{match['power']}"))
        is_relative = bool(re.search(r"relative|相对|相対", statement, re.I))
        return cls(min(bounds, default=None), is_relative, bool(_ANY_CASE.search(statement)))

    def accepts(self, printed: bytes, expected: bytes) -> bool:
        ours, theirs = _trimmed(expected), _trimmed(printed)
        return len(ours) == len(theirs) and all(map(self._same_line, theirs, ours))

    def _same_line(self, printed: bytes, expected: bytes) -> bool:
        if printed == expected:
            return True
        ours, theirs = expected.split(b" "), printed.split(b" ")
        return len(ours) == len(theirs) and all(map(self._same_word, theirs, ours))

    def _same_word(self, printed: bytes, expected: bytes) -> bool:
        if printed == expected:
            return True
        if self.any_case and expected.lower() in (b"yes", b"no"):
            return printed.lower() == expected.lower()
        if not (_NUMBER.fullmatch(printed) and _NUMBER.fullmatch(expected)):
            return False
        if _INTEGER.fullmatch(printed) and _INTEGER.fullmatch(expected):
            return False
        size, error = abs(float(expected)), abs(float(printed) - float(expected))
        if self.tolerance is not None:
            scale = max(1.0, size) if self.is_relative and not _INTEGER.fullmatch(expected) else 1.0
            return error <= self.tolerance * scale + size * 1e-15 < float("inf")
        # With no stated bound, a short decimal such as 1.10 may be a required format, so only long ones get leeway.
        if long := _LONG_DECIMAL.fullmatch(expected):
            rounding = 0.5 * 10.0 ** -len(long[1])
            return error <= max(rounding, _DEFAULT_TOLERANCE * min(1.0, size), size * 1e-12) < float("inf")
        return False


def _trimmed(output: bytes) -> list[bytes]:
    return [line.rstrip() for line in output.rstrip().splitlines()]
