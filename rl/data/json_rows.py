"""Rows of JSON and JSON Lines files, one at a time however large the file is."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from rl.core.errors import UserError
from rl.core.text import open_text
from rl.core.typed import as_typed
from rl.data.limits import MAX_DEPTH, MAX_ROW_SIZE, require_shallow, too_deep, too_large

# pandas writes NaN for a missing value.
DECODER = json.JSONDecoder(
    parse_float=lambda text: as_typed(float(text), text),
    parse_constant=lambda text: None if text == "NaN" else float(text),
)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Joining files leaves byte-order marks between rows.
_CHUNK = 2**18
_LONGEST_TOKEN = 64


class _Scanner:
    """Decodes one value at a time from a window on the file."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def expect(self, character: str) -> None:
        if not self.skip(character):
            raise self._invalid(f"Expecting {character!r}")

    def members(self, brackets: str) -> Iterator[None]:
        """Pauses before each member of a list or an object, for the caller to read it."""
        self.expect(brackets[0])
        while not self.skip(brackets[1]):
            yield
            if self.peek() != brackets[1]:
                self.expect(",")

    def value(self) -> Any:
        self.peek()
        value, end = self._decode()
        if end - self._at > MAX_ROW_SIZE:
            raise too_large(self.place)
        if self._text.count("[", self._at, end) + self._text.count("{", self._at, end) > MAX_DEPTH:
            require_shallow(self.place, [value] if not isinstance(value, dict | list) else value)
        self._advance(end)
        return value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                # A number at the window's edge may go on beyond it.
                if end < len(self._text) - _LONGEST_TOKEN or not self._read_more():
                    return value, end
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if cut_off and len(self._text) - self._at > MAX_ROW_SIZE:
                    raise too_large(self.place) from error
                if not cut_off or not self._read_more():
                    near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
                    raise self._invalid(f"{error.msg.removesuffix(' at')} near {near!r}") from error
            except RecursionError as error:
                raise too_deep(self.place) from error
            except ValueError as error:
                raise UserError(f"{self.place}: a number has too many digits.\nPut it in quotes.") from error

    def _invalid(self, cause: str) -> UserError:
        return UserError(
            f"{self.place}: this is not JSON: {cause}.\n"
            "Give one object on each line, or a list of objects, with double quotes and no comments."
        )

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def json_rows(path: Path, splits: tuple[str, ...], may_hold_list: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    key = _key_of_rows(path, splits) if may_hold_list else None
    with open_text(path) as file:
        scanner = _Scanner(file, path.name)
        for place, row in _top_values(scanner, path.name) if key is None else _held(scanner, path.name, key):
            if not isinstance(row, dict):
                raise UserError(f'{place}: a row must be a JSON object.\nWrite it as in {{"prompt": "text"}}.')
            yield place, row


def _top_values(scanner: _Scanner, name: str) -> Iterator[tuple[str, Any]]:
    if scanner.peek() == "[":
        yield from _listed(scanner, name)
        if scanner.peek():
            raise UserError(f"{scanner.place}: more follows the list of rows.\nPut all of them in one list.")
    previous, sharing = "", 1
    while scanner.peek():
        place = scanner.place
        previous, sharing = place, sharing + 1 if place == previous else 1
        yield place if sharing == 1 else f"{place}, object {sharing}", scanner.value()
        scanner.skip(",")


def _listed(scanner: _Scanner, name: str) -> Iterator[tuple[str, Any]]:
    for number, _ in enumerate(scanner.members("[]"), 1):
        yield f"{name}, row {number}", scanner.value()


def _entries(scanner: _Scanner) -> Iterator[str]:
    for _ in scanner.members("{}"):
        key = scanner.value()
        scanner.expect(":")
        yield str(key)


def _held(scanner: _Scanner, name: str, wanted: str) -> Iterator[tuple[str, Any]]:
    for key in _entries(scanner):
        if key == wanted:
            yield from _listed(scanner, f"{name}, {key}")
            return
        _holds_rows(scanner)


def _holds_rows(scanner: _Scanner) -> bool:
    """Passes over a value. Returns whether it is a list of objects other than messages."""
    if scanner.peek() != "[":
        scanner.value()
        return False
    items = (scanner.value() for _ in scanner.members("[]"))
    return sum(isinstance(item, dict) and not _is_message(item) for item in items) > 0


def _is_message(item: dict[str, Any]) -> bool:
    return item.keys() in ({"role", "content"}, {"from", "value"})


def _key_of_rows(path: Path, splits: tuple[str, ...]) -> str | None:
    """Where the rows are, if the file is one object that holds them."""
    with open_text(path) as file:
        scanner = _Scanner(file, path.name)
        keys = [key for key in _entries(scanner) if _holds_rows(scanner)] if scanner.peek() == "{" else []
        if not keys or scanner.peek():
            return None
    if found := [key for key in (*splits, "data", "rows", "examples") if key in keys]:
        return found[0]
    if len(keys) == 1 and keys[0] not in ("train", "test", "validation"):
        return keys[0]
    raise UserError(
        f"{path.name} holds lists named {', '.join(keys)}, and none is named {splits[0]}.\n"
        "Rename the list of rows, or save it in a file of its own."
    )
