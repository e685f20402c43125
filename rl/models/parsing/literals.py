"""Values as chat templates write them: JSON, Python, a mixture of the two, or Gemma's unquoted keys."""

import re
from collections.abc import Iterator
from typing import Any

_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "/": "/", "'": "'", '"': '"'}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.S)
_DELIMITED = re.compile(r'(<\|"\|>|<escape>)(.*?)\1', re.S)
# Some templates escape nothing, so a quote ends a string only where a value can end.
_QUOTED = re.compile(r"""('''|\"\"\"|'|")((?:\\.|[^\\])*?)\1(?=\s*(?:[,:)\]}]|\Z))""", re.S)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_WORD = re.compile(r"\w+")
_KEY = re.compile(r"[^\s:=,(){}\[\]][^:=,(){}\[\]]*")
_SPACE = re.compile(r"\s*")


class Cursor:
    """Reads `text` from left to right. Whatever does not fit raises `ValueError`."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    @property
    def is_done(self) -> bool:
        self._skip_space()
        return self._at == len(self._text)

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def _skip_space(self) -> None:
        self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._skip_space()
        found = pattern.match(self._text, self._at)
        if found:
            self._at = found.end()
        return found

    def take(self, text: str) -> bool:
        self._skip_space()
        is_next = self._text.startswith(text, self._at)
        if is_next:
            self._at += len(text)
        return is_next

    def expected(self, what: str) -> ValueError:
        return ValueError(f"expected {what} at {self.rest[:20]!r}")

    def items(self, end: str) -> Iterator[None]:
        """Yields before each of the items, separated by commas, up to `end`."""
        while not self.take(end):
            yield
            if self.take(end):
                return
            if not self.take(","):
                raise self.expected(f"a comma or {end}")

    def pairs(self, separator: str, end: str) -> dict[str, Any]:
        found = {}
        for _ in self.items(end):
            key = self._key()
            if not self.take(separator):
                raise self.expected(f"a name and {separator}")
            found[key] = self.value()
        return found

    def value(self) -> Any:
        text = self._string()
        if text is not None:
            return text
        if self.take("{"):
            return self.pairs(":", "}")
        for start, end in ("[]", "()"):
            if self.take(start):
                return [self.value() for _ in self.items(end)]
        if number := self.match(_NUMBER):
            return int(number[0]) if number[0].lstrip("+-").isdigit() else float(number[0])
        word = self.match(_WORD)
        if not word or word[0] not in _WORDS:
            raise self.expected("a value")
        return _WORDS[word[0]]

    def _key(self) -> str:
        text = self._string()
        if text is not None:
            return text
        bare = self.match(_KEY)
        if not bare:
            raise self.expected("a name")
        return bare[0].strip()

    def _string(self) -> str | None:
        if delimited := self.match(_DELIMITED):
            return delimited[2]
        quoted = self.match(_QUOTED)
        if not quoted:
            return None
        text = _ESCAPE.sub(_unescaped, quoted[2])
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON writes an emoji as two escapes.


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])


def literal(text: str) -> Any:
    """The value that all of `text` spells."""
    cursor = Cursor(text)
    value = cursor.value()
    if not cursor.is_done:
        raise cursor.expected("the end of the value")
    return value
