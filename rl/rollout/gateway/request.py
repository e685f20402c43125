"""The one request that every API's is converted to, and the answer that each converts back."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import xxhash

from rl.core.forms import ReplyForm
from rl.core.tool_calls import Schema, ToolCall
from rl.core.types import Message, Reply
from rl.rollout.gateway.refusal import invalid


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may, must or must not call a tool."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()
    """The tools that it may call. Without any, all."""


@dataclass(frozen=True)
class ModelRequest:
    """What counts of a request. Sampling settings are the recipe's, so they are not here."""

    messages: list[Message]
    tools: list[Schema] = field(default_factory=list)
    choice: ToolChoice = field(default_factory=ToolChoice)
    parallel_calls: bool = True
    schema: Schema | None = None
    """Of the answer."""
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    replies: int = 1
    stream: bool = False
    previous: str | None = None
    """The id of a response whose conversation this one continues."""
    instructions: int = 0
    """How many leading messages hold for this request alone, and not for one that continues it."""
    store: bool = True

    def __post_init__(self) -> None:
        names = self._names
        if unknown := [name for name in self.choice.names if name not in names]:
            raise invalid(f"tool_choice: there is no tool named {unknown[0]}. There are: {', '.join(names) or 'none'}.")
        if self.choice.mode == "required" and not names:
            raise invalid("tool_choice: a call is required, but the request has no tools.")

    @property
    def _names(self) -> tuple[str, ...]:
        return tuple(tool["function"]["name"] for tool in self.tools)

    @property
    def offered(self) -> list[Schema] | None:
        """The tools that the model is shown. A forced call hides none, so that the conversation's prefix stays."""
        if self.choice.mode == "auto" and self.choice.names:
            return [tool for tool in self.tools if tool["function"]["name"] in self.choice.names]
        return None if self.choice.mode == "none" else self.tools or None

    @property
    def form(self) -> ReplyForm | None:
        callable_tools = () if self.choice.mode == "none" else self.choice.names or self._names
        if self.choice.mode == "required":
            return ReplyForm(tools=callable_tools)
        return None if self.schema is None else ReplyForm(self.schema, callable_tools)

    @property
    def first_call_only(self) -> bool:
        """In some formats a grammar cannot stop a forced call from being followed by another."""
        return not self.parallel_calls or self.choice.mode == "required"

    def continuing(self, history: list[Message]) -> "ModelRequest":
        own = self.instructions
        return replace(self, messages=[*self.messages[:own], *history, *self.messages[own:]])


@dataclass(frozen=True)
class Answer:
    """A reply, in the parts that clients get."""

    reply: Reply
    reasoning: str
    content: str
    calls: list[ToolCall]
    stop_string: str | None = None

    @classmethod
    def of(cls, reply: Reply, first_call_only: bool = False, stop_string: str | None = None) -> "Answer":
        calls = [_with_new_id(call, reply) for call in reply.tool_calls if not call.error]
        if not calls:
            return cls(reply, reply.reasoning, reply.completion, [], stop_string)
        message, calls = reply.message, calls[:1] if first_call_only else calls
        return cls(reply, message.get("reasoning_content", ""), message["content"], calls, stop_string)

    @property
    def message(self) -> Message:
        """As a client would send it back."""
        return assistant_message(self.content, self.reasoning, self.calls)


def _with_new_id(call: ToolCall, reply: Reply) -> ToolCall:
    """Harnesses expect a call that is repeated to have a new id. One that the model wrote has to stay."""
    if call.id in reply.text:
        return call
    return replace(call, id=xxhash.xxh64_hexdigest(call.id.encode(), reply.context_tokens)[:9])


def assistant_message(content: str, reasoning: str, calls: list[ToolCall]) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [call.to_json() for call in calls]
    return message


def tool_schema(name: str, description: str | None, parameters: dict[str, Any] | None) -> Schema:
    """Templates write a schema out as it is, so every API's must come to the same keys in the same order."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
