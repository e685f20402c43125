"""What OpenAI's two APIs spell alike. Chat Completions nests some of it one level deeper."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from rl.core.tool_calls import Schema
from rl.rollout.gateway.refusal import Refusal
from rl.rollout.gateway.request import ToolChoice, tool_schema
from rl.rollout.gateway.wire import Json, Parameters


class _Flat(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, value: Any) -> Any:
        """`{"type": "function", "function": {"name": ...}}` becomes `{"type": "function", "name": ...}`."""
        if not isinstance(value, dict):
            return value
        nested = value.get(str(value.get("type", "function")))
        return value | nested if isinstance(nested, dict) else value


def _is_function(kind: Any) -> Any:
    if kind != "function":
        raise ValueError(f"tools of type {str(kind)[:50]} are not supported. Remove it, or offer it as a function")
    return kind


class Function(_Flat):
    """A tool, or a reference to one."""

    type: Annotated[str, BeforeValidator(_is_function)] = "function"
    name: str
    description: str | None = None
    parameters: Parameters | None = None

    @property
    def tool(self) -> Schema:
        return tool_schema(self.name, self.description, self.parameters)


class _AllowedTools(_Flat):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Function]


Choice = Literal["auto", "none", "required", "any"] | _AllowedTools | Function | None


def tool_choice(choice: Choice) -> ToolChoice:
    if isinstance(choice, Function):
        return ToolChoice("required", (choice.name,))
    if isinstance(choice, _AllowedTools):
        return ToolChoice(choice.mode if choice.tools else "none", tuple(tool.name for tool in choice.tools))
    return ToolChoice("required" if choice == "any" else choice or "auto")  # Mistral's word for it.


class Format(_Flat):
    """The form of an answer."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    given: Json | None = Field(None, alias="schema")

    @property
    def json_schema(self) -> Schema | None:
        if self.type == "text":
            return None
        return self.given if self.type == "json_schema" and self.given is not None else {"type": "object"}


def error_body(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}
