"""Values that remember how they were typed, so that 1.50 is a number and still reads "1.50"."""

import json
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Typed:
    """A number, list or dict whose `str` is the text that it was read from."""

    text: str

    def __str__(self) -> str:
        return self.text


class _Float(Typed, float):
    pass


class _Int(Typed, int):
    pass


class _List(Typed, list[Any]):
    pass


class _Dict(Typed, dict[str, Any]):
    pass


_KINDS: dict[type, type] = {float: _Float, int: _Int, list: _List, dict: _Dict}


def as_typed(value: T, text: str) -> T:
    """`value`, for which `str` gives `text`. Arithmetic, comparisons and JSON see the value."""
    if type(value) not in _KINDS or (isinstance(value, int | float) and str(value) == text):
        return value
    typed = _KINDS[type(value)](value)
    typed.text = text
    return cast(T, typed)


def text_of(value: Any) -> str:
    """Lists and objects are written as JSON. What a file spelled in its own way, such as 1.50, stays so."""
    return _json(value) if isinstance(value, list | dict) else str(value)


def _json(value: Any) -> str:
    if hasattr(value, "text"):
        return value.text
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(str(key))}: {_json(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False, default=str)
