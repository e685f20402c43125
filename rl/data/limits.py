"""The largest and deepest row that is read."""

from typing import Any

from rl.core.errors import UserError

MAX_ROW_SIZE = 16 * 2**20
"""In characters of a text file, or bytes of a Parquet table."""
MAX_DEPTH = 64


def too_large(place: str) -> UserError:
    return UserError(
        f"{place}: this row is larger than the limit of {MAX_ROW_SIZE >> 20} MiB.\n"
        "Look for a quote that is never closed, or keep large values in files that the row names."
    )


def too_deep(place: str) -> UserError:
    return UserError(f"{place}: this row nests more than {MAX_DEPTH} lists and objects.\nFlatten it.")


def require_shallow(place: str, row: Any) -> None:
    level = [row]
    for _ in range(MAX_DEPTH):
        inner = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return
    raise too_deep(place)
