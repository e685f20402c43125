"""Filling a row's columns into a prompt."""

import re
from collections.abc import Mapping
from typing import Any

import rl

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


def fill(template: str, row: Mapping[str, Any]) -> str:
    """Substitutes `{column}` and nothing else. `{{name}}` gives `{name}`."""

    def piece(match: re.Match[str]) -> str:
        if match["column"]:
            return rl.text_of(row[match["column"]])
        return match["verbatim"] or "{" + match["escaped"] + "}"

    return _PIECES.sub(piece, template)
