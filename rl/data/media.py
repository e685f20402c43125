"""Refusing rows whose question is partly a picture or a sound, which the model would never be shown."""

import re
from typing import Any

from rl.core.errors import UserError
from rl.data.likeness import column_name

_COLUMN = re.compile(r"(?:^|_)(image|img|video|audio)s?(?:_?(?:\d+|paths?|urls?|files?|bytes))?$")
_LOCATION = re.compile(
    r"^data:(image|video|audio)/|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|webm|wav|mp3|flac)(\?\S*)?$", re.I
)
_LONGEST_NAME = 512


def require_text_only(place: str, row: dict[str, Any]) -> None:
    for column, value in row.items():
        named = _COLUMN.search(column_name(column))
        if named and _is_media(value):
            medium = {"img": "image"}.get(named[1], named[1])
            raise UserError(
                f"{place}: the column {column} holds {medium} data, and Inflight trains on text only.\n"
                "Leave out such rows. If the text is enough to answer them, remove that column."
            )


def _is_media(value: Any) -> bool:
    """A column named `image` may also name a container, as in `python:3.12`."""
    if isinstance(value, str):
        return len(value) > _LONGEST_NAME or bool(_LOCATION.search(value.strip()))  # Long text is base64.
    if isinstance(value, dict | list):
        return any(map(_is_media, value.values() if isinstance(value, dict) else value))
    return value is not None and not isinstance(value, int | float)  # Bytes, or what `datasets` decoded.
