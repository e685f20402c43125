"""Filling a row's columns into a prompt."""

import json
import re
from collections.abc import Mapping
from typing import Any

_NAME = r"[^\W\d][\w.-]*(?: [\w.-]+)*"
_PIECES = re.compile(
    rf"""
    (?P<verbatim> \$\{{[^{{}}]*\}} | \\(?![nt]\{{)[a-zA-Z]+(?:\{{[^{{}}]*\}})+ )  # ${{price}}, \boxed{{x}}
    | \{{\{{(?P<escaped>{_NAME.replace(" ", "[ ]")})\}}\}}
    | \{{(?P<column>{_NAME.replace(" ", "[ ]")})\}}
    """,
    re.VERBOSE,
)


def columns_of(template: str) -> list[str]:
    return [match["column"] for match in _PIECES.finditer(template) if match["column"]]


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


def fill(template: str, row: Mapping[str, Any]) -> str:
    """Substitutes `{column}` and nothing else. `{{name}}` gives `{name}`."""

    def piece(match: re.Match[str]) -> str:
        if match["column"]:
            return text_of(row[match["column"]])
        return match["verbatim"] or "{" + match["escaped"] + "}"

    return _PIECES.sub(piece, template)
