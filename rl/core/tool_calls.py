"""A tool call, and a reply that has been taken apart. `rl.models.parsing` reads them out of text."""

import json
from dataclasses import dataclass, field
from typing import Any

Schema = dict[str, Any]


@dataclass
class ToolCall:
    """A call that a reply makes. If it cannot be read, `error` says why."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    error: str | None = None

    @property
    def text(self) -> str:
        """In the Hermes format, which stands in where a model has none of its own."""
        body = json.dumps({"name": self.name, "arguments": self.arguments}, ensure_ascii=False)
        return f"<tool_call>\n{body}\n</tool_call>"

    def to_json(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}

    @classmethod
    def from_json(cls, call: dict[str, Any]) -> "ToolCall":
        """OpenAI's form. Its arguments may be JSON text or an object."""
        function = call.get("function", call)
        return cls(function["name"], as_arguments(function.get("arguments")), call.get("id") or "")


def as_arguments(value: Any) -> dict[str, Any]:
    value = json.loads(value) if isinstance(value, str) and value.strip() else value or {}
    if not isinstance(value, dict):
        raise ValueError("its arguments must be a JSON object")
    return value


@dataclass
class ParsedReply:
    """The parts of a reply."""

    reasoning: str
    completion: str
    """All that is not reasoning."""
    content: str
    """The completion without the calls that could be read."""
    calls: list[ToolCall] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"calls": [vars(call) for call in self.calls]}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "ParsedReply":
        calls = [ToolCall(**call) for call in saved["calls"]]
        return cls(saved["reasoning"], saved["completion"], saved["content"], calls)
