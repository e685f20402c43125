"""Reading a data set as its recipe asks: several files, other column names, a filter, and rows to skip."""

import difflib
import glob
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rl.core.errors import UserError, describe
from rl.core.plugins import load_function
from rl.core.typed import text_of
from rl.data.columns import COLUMNS, NUMBERED_CHOICE, PART_OF_A_PROMPT, column_name, is_blank, present
from rl.data.layouts import Choice, Layout
from rl.data.rows import read_rows

Row = dict[str, Any]

_PLACES_LISTED = 20
_ROWS_SEARCHED = 1000  # For columns that belong in the prompt.
_OF_TESTS = ("tests", "cases", "test_setup", "entry_point", "instructions")


@dataclass(frozen=True)
class Chores:
    """The recipe's keys for a data set. `key` is where they stand, such as `envs.math`."""

    key: str
    columns: Mapping[str, str | Literal[False]]
    filter: str | Mapping[str, Any] | None
    transform: str | None
    skip_unusable: float


def is_pattern(source: str) -> bool:
    return "*" in source and not os.path.exists(source)


def expand(sources: list[str]) -> list[str]:
    """Each pattern becomes its files, in the order of their names."""
    found = []
    for source in sources:
        matches = sorted(glob.glob(source, recursive=True)) if is_pattern(source) else [source]
        if not matches:
            raise UserError(f"No file matches {source}.\nCorrect the pattern. Paths are relative to the recipe.")
        found += matches
    return found


class Reading:
    """One pass over a split's rows, and the record of what became of them and of their columns."""

    def __init__(self, chores: Chores) -> None:
        self._chores = chores
        mapped = frozenset(column_name(name) for name, source in chores.columns.items() if source)
        self._choice = Choice(mapped, frozenset(map(column_name, chores.columns)) - mapped)
        self._ignored = {name for part in self._choice.ignored for name in (part, *COLUMNS.get(part, ()))}
        _require_no_misspelling(chores)
        self._transform = load_function(chores.transform) if chores.transform else None
        self._keeps = load_function(chores.filter) if isinstance(chores.filter, str) else None
        self._found: set[str] = set()
        self._headers: dict[tuple[str, ...], None] = {}
        self._suspects: dict[str, str] = {}
        self._skipped: list[str] = []
        self._place = self._columns_seen = ""
        self.used: dict[str, str] = {}
        self.rows = self.filtered = self.skipped = 0

    def layouts(self, sources: list[str], split: str, beside: list[str] | None = None) -> Iterator[Layout]:
        """Places are told apart from those of the sources `beside` too."""
        files = expand(sources)
        others = [*files, *expand(beside or [])]
        for source in files:
            name = Path(source).name.partition(":")[0]
            label = _label(source, name, others)
            for place, raw in read_rows(source, split):
                place = place if label == name else label + place.removeprefix(name)
                if not all(map(is_blank, raw.values())) and (row := self._prepared(place, raw)) is not None:
                    self._headers[tuple(row)] = None
                    yield Layout(place, row, self.used, self._choice)
        self._require_named_columns()

    def _prepared(self, place: str, row: Row) -> Row | None:
        """None for a row that is left out."""
        chores, self._place = self._chores, place
        result: Any = row
        if chores.filter and not self._passes(place, row):
            result = None
        elif self._transform:
            result = self._called("transform", self._transform, place, row)
        if result is None:
            self.filtered += 1
            return None
        if not isinstance(result, dict):
            raise UserError(f"{chores.key}.transform gave {result!r:.60} for {place}.\nReturn a dict, or None.")
        self.rows += 1
        return self._renamed(result) if chores.columns else result

    def _passes(self, place: str, row: Row) -> bool:
        if self._keeps:
            return bool(self._called("filter", self._keeps, place, row))
        wanted = self._chores.filter
        assert isinstance(wanted, Mapping)
        values = {column: self._look_up(row, column) for column in wanted}
        return all(_is_among(values[column], allowed) for column, allowed in wanted.items())

    def _called(self, option: str, function: Callable[[Row], Any], place: str, row: Row) -> Any:
        try:
            return function(row)
        except Exception as error:
            key = f"{self._chores.key}.{option}"
            raise UserError(f"{key} failed on {place}: {describe(error)}\nCorrect that function.") from error

    def _renamed(self, row: Row) -> Row:
        columns = self._chores.columns
        values = {name: self._look_up(row, source) for name, source in columns.items() if source}
        return {name: value for name, value in row.items() if column_name(name) not in self._choice.mapped} | values

    def _look_up(self, row: Row, path: str) -> Any:
        """A column, or with dots a field inside one. None if the row lacks it."""
        value: Any = row
        is_column = column_name(path) in map(column_name, row)
        for step in [path] if is_column else path.split("."):
            if isinstance(value, list) and step.isdigit() and int(step) < len(value):
                value = value[int(step)]
                continue
            names = {column_name(name): name for name in value} if isinstance(value, dict) else {}
            if column_name(step) not in names:
                self._columns_seen = self._columns_seen or f"{self._place} has: {present(row)}"
                return None
            value = value[step if step in value else names[column_name(step)]]
        self._found.add(path)
        return value

    def _require_named_columns(self) -> None:
        chores = self._chores
        filtered = chores.filter if isinstance(chores.filter, Mapping) else {}
        named = [*(("filter", path) for path in filtered), *(("columns", path) for path in chores.columns.values())]
        for option, path in named:
            was_sought = self.rows or (self.filtered and option == "filter")
            if path and path not in self._found and was_sought:
                raise UserError(
                    f"{chores.key}.{option} names the column {path}, but {self._columns_seen}.\nCorrect it."
                    + (" The usual name comes first, and your column after it." if option == "columns" else "")
                )

    def skip(self, place: str, error: UserError) -> None:
        """Leaves out a row that cannot be used, or raises if the recipe does not allow that."""
        if not self._chores.skip_unusable:
            self._require_named_columns()
            raise UserError(f"{error} To leave out such rows, set {self._chores.key}.skip_unusable=0.05.") from error
        self.skipped += 1
        if len(self._skipped) < _PLACES_LISTED:
            fault = str(error).splitlines()[0]
            self._skipped.append(fault if fault.startswith(place) else f"{place}: {fault}")

    def note_prompt(self, layout: Layout, messages: object) -> None:
        """Looks for columns that seem to belong in the prompt, and are not in it."""
        if self.rows > _ROWS_SEARCHED:
            return
        likely = {name for name in layout.data if name in PART_OF_A_PROMPT or NUMBERED_CHOICE.fullmatch(name)}
        for name in likely.difference(self.used, self._suspects, self._ignored):
            value = layout.data[name]
            texts = [text_of(item).strip() for item in (value if isinstance(value, list) else [value])]
            if value and not all(repr(text)[1:-1] in repr(messages) or text in str(messages) for text in texts):
                self._suspects[name] = layout.place

    def require_few_skipped(self) -> None:
        chores = self._chores
        if self.skipped > chores.skip_unusable * self.rows:
            raise UserError(
                f"{chores.key}: {self._skipped_rows()}\nThat is more than skip_unusable allows "
                f"({chores.skip_unusable:g}). Correct those rows, or raise it."
            )

    def _skipped_rows(self) -> str:
        more = [f"and {self.skipped - len(self._skipped):,} more"] if self.skipped > len(self._skipped) else []
        return "\n  ".join([f"{self.skipped:,} of {self.rows:,} rows cannot be used:", *self._skipped, *more])

    def columns_report(self, graded: frozenset[str] | None = None) -> str:
        """Which columns became what. `graded` are those that graders are known to read, if there are graders."""
        sources = {column_name(name): source for name, source in self._chores.columns.items() if source}
        names = {column_name(name): name for header in self._headers for name in header}
        used = self.used
        if graded is not None:
            tests = {name: "the tests" for part in _OF_TESTS for name in COLUMNS[part]}
            used = tests | dict.fromkeys(graded, "a grader") | used
        by_use: dict[str, list[str]] = {}
        for name in (name for name in names if name in used):
            by_use.setdefault(used[name], []).append(sources.get(name) or names[name])
        parts = [f"{', '.join(columns)} \u2192 {use}" for use, columns in by_use.items()]
        origins = {column_name(part) for source in sources.values() for part in (source, source.partition(".")[0])}
        if unused := [written for name, written in names.items() if name not in used and name not in origins]:
            parts.append(f"unused{'' if graded is None else ', unless a grader reads them'}: {', '.join(unused)}")
        if self.filtered:
            parts.append(f"{self.filtered:,} rows were filtered out")
        return "; ".join(parts)

    def warnings(self) -> list[str]:
        key = self._chores.key
        found = [
            f"{key}: the column {name} looks as if it belongs in the prompt, but is not in it ({place}). "
            f"Look with `rl preview`. If that is intended, set {key}.columns.{name}=false."
            for name, place in sorted(self._suspects.items())
            if name not in self.used
        ]
        return [*found, f"{key}: {self._skipped_rows()}\nThey are left out."] if self.skipped else found


def _require_no_misspelling(chores: Chores) -> None:
    """Any name is allowed, since a grader may read it. One that is nearly a usual name is a slip."""
    usual = {name for names in COLUMNS.values() for name in names}
    for name in set(map(column_name, chores.columns)) - usual:
        close = ["completion"] if name == "reply" else difflib.get_close_matches(name, usual, 1, 0.8)
        if close and name.isalpha() and (name == "reply" or abs(len(name) - len(close[0])) <= 1):
            raise UserError(f"{chores.key}.columns.{name} is no usual name of a column.\nDid you mean {close[0]}?")


def _is_among(value: Any, allowed: Any) -> bool:
    """As text, since a CSV cell holds 3 and true as text."""
    spelled = {text_of(item).strip().casefold() for item in (allowed if isinstance(allowed, list) else [allowed])}
    return text_of(value).strip().casefold() in spelled


def _label(source: str, name: str, sources: list[str]) -> str:
    """A place begins with its file's name, and where that is shared, with as few folders as tell the files apart.

    Not with the whole path, because a place can be an id, and a pipeline's folder may be moved.
    """
    namesakes = {other for other in sources if Path(other).name.partition(":")[0] == name} - {source}
    if not namesakes:
        return name
    parts = Path(source).parts
    for count in range(1, len(parts)):
        if all(Path(other).parts[-count:] != parts[-count:] for other in namesakes):
            return "/".join(parts[-count:])
    return source
