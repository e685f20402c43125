"""Reading the rows of a data file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl.core.errors import UserError
from rl.core.text import open_text


def read_rows(source: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row of a JSON Lines file, after its place, such as "train.jsonl, line 3"."""
    path = Path(source)
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            place = f"{path.name}, line {number}"
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"{place}: this is not JSON: {error.msg}.\nPut one object on each line.") from error
            if not isinstance(row, dict):
                raise UserError(f"{place}: a row must be a JSON object.\nPut one object on each line.")
            yield place, row
