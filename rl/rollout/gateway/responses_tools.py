"""The Responses API's tools as the plain functions that models know, and a call as its client declared the tool."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Discriminator, Tag

from rl.core.tool_calls import Schema
from rl.rollout.gateway.openai_fields import Function
from rl.rollout.gateway.request import tool_schema

INPUT = "input"
"""The one argument of a custom tool."""


class Declared(NamedTuple):
    """A tool as the model is shown it, and as its client knows it."""

    schema: Schema
    name: str
    namespace: str | None
    is_custom: bool


class _Custom(BaseModel):
    """A tool that takes free text."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: dict[str, str] | None = None

    @property
    def parameters(self) -> Schema:
        text: Schema = {"type": "string"}
        if grammar := (self.format or {}).get("definition"):
            text["description"] = f"It must follow this grammar:\n{grammar}"
        return {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}


def _kind(tool: Any) -> str:
    """`Function` explains that the other kinds are not supported."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    return kind if kind in ("custom", "namespace") else "function"


_Member = Annotated[Function, Tag("function")] | Annotated[_Custom, Tag("custom")]


class _Namespace(BaseModel):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: list[Annotated[_Member, Discriminator(_kind)]]


Tool = Annotated[_Member | Annotated[_Namespace, Tag("namespace")], Discriminator(_kind)]


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def declared(tools: list[Tool]) -> dict[str, Declared]:
    """By the name that the model calls."""
    return {full_name(one.name, one.namespace): one for tool in tools for one in _members(tool)}


def _members(tool: Tool) -> Iterator[Declared]:
    if not isinstance(tool, _Namespace):
        yield _declare(tool, None, tool.description)
        return
    for index, member in enumerate(tool.tools):
        # A namespace has no place in a chat template, so its first tool brings its description.
        descriptions = (tool.description if index == 0 else None), member.description
        yield _declare(member, tool.name, "\n".join(filter(None, descriptions)) or None)


def _declare(tool: Function | _Custom, namespace: str | None, description: str | None) -> Declared:
    schema = tool_schema(full_name(tool.name, namespace), description, tool.parameters)
    return Declared(schema, tool.name, namespace, isinstance(tool, _Custom))
