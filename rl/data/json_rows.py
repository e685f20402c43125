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
_SPACE = re.compile(r"[\s\ufeff]*")  # Joining files leaves byte-order marks between rows.
_BETWEEN_ROWS = re.compile(f"{_SPACE.pattern},?{_SPACE.pattern}")
_CHUNK = 2**16


class _Scanner:
    """Steps over the brackets and commas between rows, and has `json` decode each row.

    ijson refuses NaN and respells 1e3 as 1E+3, and `json.load` takes four times the file's size in memory.
    """

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if not self._read_ahead(_CHUNK):
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def expect(self, character: str) -> None:
        if not self.skip(character):
            raise self._invalid(f"Expecting {character!r}")

    def members(self, closing: str) -> Iterator[None]:
        """Pauses before each member of the list or object that was just opened, for the caller to read it."""
        while not self.skip(closing):
            yield
            if self.peek() != closing:
                self.expect(",")

    def next_row(self) -> bool:
        """Passes the space and any comma between two rows, in one step, since a file may have millions."""
        self._advance(_BETWEEN_ROWS.match(self._text, self._at).end())  # type: ignore[union-attr]
        if len(self._text) - self._at < _CHUNK:
            self.skip(",")
            return bool(self.peek())
        return True

    def value(self) -> Any:
        self.peek()
        return self.value_here()

    def value_here(self) -> Any:
        try:
            value, end = DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            if self._read_ahead(min(len(self._text) - self._at + 1, MAX_ROW_SIZE + _CHUNK)):
                return self.value()  # The window may have cut the row off.
            reached = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            if reached - self._at > MAX_ROW_SIZE:
                raise too_large(self.place) from error
            near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
            raise self._invalid(f"{error.msg.removesuffix(' at')} near {near!r}") from error
        except RecursionError as error:
            raise too_deep(self.place) from error
        except ValueError as error:
            raise UserError(f"{self.place}: a number has too many digits.\nPut it in quotes.") from error
        if end - self._at > MAX_ROW_SIZE:
            raise too_large(self.place)
        if self._text.count("[", self._at, end) + self._text.count("{", self._at, end) > MAX_DEPTH:
            require_shallow(self.place, value if isinstance(value, dict | list) else [])
        self._advance(end)
        return value

    def _invalid(self, cause: str) -> UserError:
        return UserError(
            f"{self.place}: this is not JSON: {cause}.\n"
            "Give one object on each line, or a list of objects, with double quotes and no comments."
        )

    def _read_ahead(self, size: int) -> bool:
        """Reads on if fewer than `size` characters are left in the window. Returns whether the window grew."""
        if len(self._text) - self._at >= size:
            return False
        more = self._file.read(size)
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to


def json_rows(path: Path, splits: tuple[str, ...], may_hold_list: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    wanted = _key_of_rows(path, splits) if may_hold_list else None
    with open_text(path) as file:
        scanner = _Scanner(file, path.name)
        if wanted is None:
            rows = _top_values(scanner, path.name)
        else:
            rows = ((f"{path.name}, {key}, row {n}", row) for key, n, row in _held(scanner) if key == wanted)
        for place, row in rows:
            if not isinstance(row, dict):
                raise UserError(f'{place}: a row must be a JSON object.\nWrite it as in {{"prompt": "text"}}.')
            yield place, row


def _top_values(scanner: _Scanner, name: str) -> Iterator[tuple[str, Any]]:
    if scanner.skip("["):
        for number, _ in enumerate(scanner.members("]"), 1):
            yield f"{name}, row {number}", scanner.value()
        if scanner.peek():
            raise UserError(f"{scanner.place}: more follows the list of rows.\nPut all of them in one list.")
    previous, sharing = "", 1
    while scanner.next_row():
        place = scanner.place
        previous, sharing = place, sharing + 1 if place == previous else 1
        yield place if sharing == 1 else f"{place}, object {sharing}", scanner.value_here()


def _held(scanner: _Scanner) -> Iterator[tuple[str, int, Any]]:
    """Each item of each list in the file's first object, after the list's key and the item's number."""
    if not scanner.skip("{"):
        return
    for _ in scanner.members("}"):
        key = str(scanner.value())
        scanner.expect(":")
        if scanner.skip("["):
            yield from ((key, number, scanner.value()) for number, _ in enumerate(scanner.members("]"), 1))
        else:
            scanner.value()


def _is_row(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() not in ({"role", "content"}, {"from", "value"})


def _key_of_rows(path: Path, splits: tuple[str, ...]) -> str | None:
    """Where the rows are, if the file is one object that holds them."""
    with open_text(path) as file:
        scanner = _Scanner(file, path.name)
        keys = list(dict.fromkeys(key for key, _, item in _held(scanner) if _is_row(item)))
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
