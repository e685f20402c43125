"""Refusing rows whose question is partly a picture or a sound, which the model would never be shown."""

import functools
import re
from typing import Any

from rl.core.errors import UserError
from rl.data.columns import column_name
from rl.data.layouts import Layout

_COLUMN = re.compile(r"(?:^|_)(image|img|video|audio)s?(?:_?(?:\d+|paths?|urls?|files?|bytes))?$")
_LOCATION = re.compile(
    r"^data:(image|video|audio)/|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|webm|wav|mp3|flac)(\?\S*)?$", re.I
)
_LONGEST_NAME = 512


def require_text_only(row: Layout) -> None:
    """Media in a column that the recipe ignores is removed instead."""
    for column, medium in _media_columns(tuple(row.data)):
        if not _is_media(row.data[column]):
            continue
        if column_name(column) in row.choice.ignored:
            del row.data[column]
        else:
            raise UserError(
                f"{row.place}: the column {column} holds {medium} data, and Inflight trains on text only.\n"
                f"If the text is enough to answer it, set `columns: {{{column}: false}}`."
            )


@functools.lru_cache(maxsize=256)
def _media_columns(names: tuple[str, ...]) -> list[tuple[str, str]]:
    named = {name: _COLUMN.search(column_name(name)) for name in names}
    return [(name, found[1].replace("img", "image")) for name, found in named.items() if found]


def _is_media(value: Any) -> bool:
    """A column named `image` may also name a container, as in `python:3.12`."""
    if isinstance(value, str):
        return len(value) > _LONGEST_NAME or bool(_LOCATION.search(value.strip()))  # Long text is base64.
    if isinstance(value, dict | list):
        return any(map(_is_media, value.values() if isinstance(value, dict) else value))
    return value is not None and not isinstance(value, int | float)  # Bytes, or what `datasets` decoded.
