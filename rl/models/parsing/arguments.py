"""Giving arguments their types, in formats that quote nothing. Only the schema tells the text 007 from a number."""

import json
from collections.abc import Iterator
from typing import Any

from rl.core.tool_calls import Schema
from rl.models.parsing.literals import literal

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Signatures:
    """The parameters of the tools that were offered."""

    def __init__(self, tools: list[Schema]) -> None:
        functions = (tool.get("function", tool) for tool in tools)
        self._parameters = {function["name"]: function.get("parameters") or {} for function in functions}

    def __contains__(self, name: str) -> bool:
        return name in self._parameters

    def typed(self, tool: str, key: str, text: str) -> Any:
        """What `text` stands for. If it fits no type it stays text, which the tool then accepts or refuses."""
        options = self._options(tool, key)
        members = [member for option in options for member in _members(option)]
        if text in members:
            return text
        try:
            value = literal(text)
        except (ValueError, RecursionError):
            return text
        if isinstance(value, str):  # Its quotes belong to it, unless the schema lists it without them.
            return value if value in members else text

        types = {name for option in options for name in _types(option)}
        if "string" in types:
            # Text that happens to be a number loses nothing by staying text.
            fits = _type_of(value) in types & {"null", "array", "object"}
        elif not types and isinstance(value, int | float) and not isinstance(value, bool):
            fits = json.dumps(value) == text.strip()  # Otherwise 3.10 would become 3.1.
        else:
            fits = True
        return value if fits else text

    def allows_text(self, tool: str, key: str) -> bool:
        types = {name for option in self._options(tool, key) for name in _types(option)}
        return not types or "string" in types

    def _options(self, tool: str, key: str) -> list[Schema]:
        root = self._parameters.get(tool, {})
        options: list[Schema] = []
        for whole in _alternatives(root, root):
            schema = (whole.get("properties") or {}).get(key, whole.get("additionalProperties"))
            options += _alternatives(schema, root)
        return options


def _alternatives(schema: Any, root: Schema, seen: frozenset[str] = frozenset()) -> Iterator[Schema]:
    """A schema and all that it refers to or combines. The schemas `true` and `false` say nothing about types."""
    if not isinstance(schema, dict):
        return
    yield schema
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference not in seen:
        yield from _alternatives(_resolve(reference, root), root, seen | {reference})
    for combination in ("anyOf", "oneOf", "allOf"):
        for option in schema.get(combination) or ():
            yield from _alternatives(option, root, seen)


def _resolve(reference: str, root: Schema) -> Any:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _members(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum") or []


def _types(schema: Schema) -> list[str]:
    declared = schema.get("type") or []
    names = [declared] if isinstance(declared, str) else list(declared)
    if schema.get("nullable"):
        names.append("null")
    return names + [_type_of(member) for member in _members(schema)]


def _type_of(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")
