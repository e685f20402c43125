"""Rows of CSV and TSV files as spreadsheets save them. Cells stay text, unless they hold a list or an object."""

import ast
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from rl.core.errors import UserError
from rl.core.text import open_text
from rl.core.typed import as_typed
from rl.data.json_rows import DECODER
from rl.data.limits import MAX_DEPTH, MAX_ROW_SIZE, require_shallow, too_deep, too_large

_SAMPLE_ROWS = 40
_TITLE_ROWS = 4
_USUAL_NAMES = {"messages", "prompt", "question", "problem", "instruction", "input", "query", "text", "answer", "label"}
_PROSE = re.compile(r":( |$)|(\S+ +){3}\S")  # A label with its colon, or four words.
_BRACKET = re.compile(r" *[\[{]")
_PYTHON_LITERAL = re.compile(r" *\[?[\[{]'")  # What pandas writes for a nested value.

Record = tuple[int, list[str]]
"""A line number, and the cells of the row that starts there."""


@dataclass
class _Layout:
    """One way to read a table, and how well it fits the first rows."""

    dialect: dict[str, Any]
    header: Record
    plausibility: tuple[bool, bool, float]


def csv_rows(path: Path, delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    # csv.Sniffer and CleverCSV can miss the header of an all-text table, and CleverCSV splits a lone column at
    # its punctuation. Neither finds a title, and pyarrow refuses one.
    layouts = [_layout(path, candidate) for candidate in dict.fromkeys(delimiter + ",;\t|")]
    if not (found := [layout for layout in layouts if layout]):
        return
    layout = max(found, key=lambda layout: layout.plausibility)
    start, header = layout.header
    names = _names(f"{path.name}, line {start}", header)
    with open_text(path) as file:
        for line, cells in _records(file, path.name, layout.dialect | {"strict": True}, start + 1):
            if cells != header:  # Joining files repeats it.
                place = f"{path.name}, line {line}"
                yield place, _row(place, names, cells)


def _records(file: TextIO, name: str, dialect: dict[str, Any], first_line: int = 1) -> Iterator[Record]:
    """The rows that are not blank."""
    line, size = first_line, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for text in itertools.islice(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), first_line - 1, None):
            if (size := size + len(text)) > MAX_ROW_SIZE:
                raise too_large(f"{name}, line {line}")
            yield text

    reader = csv.reader(lines(), **dialect)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line, size = first_line + reader.line_num, 0
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: the quotes in this row do not pair up ({error}).\n"
            'Put the whole cell in quotes, and write each quote inside it twice: "".'
        ) from error


def _sample(path: Path, dialect: dict[str, Any]) -> list[Record]:
    with open_text(path) as file:
        records = itertools.islice(_records(file, path.name, dialect), _SAMPLE_ROWS)
        return [record for record in records if not record[1][0].startswith("sep=")]  # Excel's hint.


def _layout(path: Path, delimiter: str) -> _Layout | None:
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if not (sample := _sample(path, dialect | {"skipinitialspace": True})):
        return None
    line, names = _header(sample)
    header = next((record for record in _sample(path, dialect) if record[0] == line), (line, names))
    if len(names) > 1 and all(cell.startswith(" ") for cell in header[1][1:]):
        dialect, header = dialect | {"skipinitialspace": True}, (line, names)
    if delimiter == "\t" and len(names) > 1 and not _quotes_pair_up(path, dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # Many programs write tab-separated text without quoting.
    body = [cells for start, cells in sample if start >= line]
    even = sum(len(cells) == len(names) for cells in body) / len(body)
    several = _filled(names) > 1
    return _Layout(dialect, header, (_usual_names(names) > 0, several, even if several else 0))


def _quotes_pair_up(path: Path, dialect: dict[str, Any]) -> bool:
    try:
        _sample(path, dialect | {"strict": True})
    except UserError:
        return False
    return True


def _header(sample: list[Record]) -> Record:
    """The first row, unless all the rows above a later one are clearly a title."""
    width = Counter(_width(cells) for _, cells in sample).most_common(1)[0][0]
    several = [record for record in sample if _filled(record[1]) > 1]
    named = [record for record in [*several, *sample] if _usual_names(record[1])]
    wide = [record for record in several if _width(record[1]) >= width]
    for candidate in named[:1] + wide[:1] + several[:1]:
        index = sample.index(candidate)
        above, below = sample[:index], sample[index + 1 :]
        blank_above = bool(above) and candidate[0] - above[-1][0] > 1
        blank_below = bool(below) and below[0][0] - candidate[0] > 1
        set_apart = blank_above and not blank_below
        if width == 1 == _filled(candidate[1]):
            # One column has no shape to go by, but a lone word above sentences stands out.
            sentences = sum(len("".join(cells).split()) > 2 for _, cells in below)
            if index <= _TITLE_ROWS and (set_apart or sentences > len(below) / 2):
                return candidate
        elif all(_is_title(cells, sample[index:], width, set_apart) for _, cells in above):
            return candidate
    return sample[0]


def _is_title(cells: list[str], table: list[Record], width: int, set_apart: bool) -> bool:
    """Data can hold words such as "question", so those in the table's first row never settle it alone."""
    header, *body = (row for _, row in table)
    names = min(_usual_names(header), 2)
    narrow = _width(cells) < width
    lone = _filled(cells) == 1
    if _usual_names(cells):
        return lone and narrow + names >= 2
    if lone:
        heads_indexed_column = _width(cells) == 2 and header[0].isdigit()  # pandas leaves its index without a name.
        return (width > 1 or names > 1) and not heads_indexed_column
    prose = any(_PROSE.search(cell.strip()) for cell in cells)
    comment_or_date = cells[0].startswith("# ") or (_has_number(cells) and not _has_number(header))
    if narrow:
        heads_numbers = any(map(_has_number, body)) and not _has_number(header)
        return set_apart or prose or comment_or_date or heads_numbers or names > 1
    return (comment_or_date and names > 0) or set_apart + prose + names >= 3


def _width(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell.strip())


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_names(cells: list[str]) -> int:
    return len(_USUAL_NAMES & {cell.strip().casefold() for cell in cells})


def _has_number(cells: list[str]) -> bool:
    return any(cell.strip()[:1].isdigit() for cell in cells)


def _names(place: str, header: list[str]) -> list[str]:
    names = [cell.strip() for cell in header[: _width(header)]]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{place}: two columns are named {twice[0]!r}.\nRename one, or add a header above this row.")
    return names


def _row(place: str, names: list[str], cells: list[str]) -> dict[str, Any]:
    if any(map(str.strip, cells[len(names) :])) or len(cells) == 1 < len(names):
        raise UserError(
            f"{place}: the header has {len(names)} columns ({', '.join(names)}), but this row has {_width(cells)}.\n"
            "Put quotes around cells that contain the separator, and remove lines that are not rows."
        )
    # A column without a name is a margin, or the index that pandas writes.
    pairs = zip(names, cells, strict=False)
    return {name: _nested(place, cell) if _BRACKET.match(cell) else cell for name, cell in pairs if name}


def _nested(place: str, cell: str) -> Any:
    try:
        value = ast.literal_eval(cell) if _PYTHON_LITERAL.match(cell) else DECODER.decode(cell)
    except (RecursionError, MemoryError) as error:
        raise too_deep(place) from error
    except (ValueError, SyntaxError, TypeError):
        return cell  # Text that only starts with a bracket.
    if not isinstance(value, list | dict):
        return cell
    if cell.count("[") + cell.count("{") >= MAX_DEPTH:
        require_shallow(place, [value])
    return as_typed(value, cell)
