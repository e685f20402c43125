"""A recipe as a list of keys, and how several runs' recipes differ."""

import json
from collections.abc import Iterator
from typing import Any

from rl.config.stored import with_defaults, with_keys_of
from rl.runs.changes import changes

Row = dict[str, Any]

_DEEPEST = 4  # As in envs.NAME.graders.NAME.


def settings(recipe: Row) -> list[Row]:
    by_depth = [dict(_flat(with_defaults(_sections_only(recipe, depth)))) for depth in range(_DEEPEST + 1)]
    # A section such as `learner.lora` is off by default, so all of it is worth showing.
    optional = tuple(f"{key}." for defaults in by_depth for key, value in defaults.items() if value is None)

    def is_default(key: str, value: Any) -> bool:
        return not key.endswith(".use") and not key.startswith(optional) and by_depth[-1].get(key, ...) == value

    return [{"key": key, "value": _text(value), "isDefault": is_default(key, value)} for key, value in _flat(recipe)]


def differences(recipes: list[Row]) -> list[list[str]]:
    """A row for each key that differs: the key, and each recipe's value. A key that is merely newer does not differ."""
    rows: dict[str, list[str]] = {}
    for number, recipe in enumerate(recipes[1:], 1):
        first, other = with_keys_of(recipes[0], recipe), with_keys_of(recipe, recipes[0])
        for key, old, new in changes(first, other):
            rows.setdefault(key, [_text(old)] * len(recipes))[number] = _text(new)
    return [[key, *values] for key, values in rows.items()]


def _sections_only(section: Row, depth: int) -> Row:
    """`use` stays, since it decides which keys a section has."""
    sections = {key: value for key, value in section.items() if depth and isinstance(value, dict) and value}
    inner = {key: _sections_only(value, depth - 1) for key, value in sections.items()}
    return inner | ({"use": section["use"]} if "use" in section else {})


def _flat(section: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _text(value: Any) -> str:
    """As it would be typed after `key=`."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
