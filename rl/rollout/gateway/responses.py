"""The requests of OpenAI's Responses API."""

import itertools
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from rl.core.tool_calls import ToolCall
from rl.core.types import Message
from rl.rollout.gateway import openai_fields, responses_tools, wire
from rl.rollout.gateway.refusal import invalid
from rl.rollout.gateway.request import ModelRequest, assistant_message
from rl.rollout.gateway.responses_writer import ResponseWriter

# They change what the model is asked, so to pass over one would be to answer another request.
_UNSUPPORTED = {
    "conversation": "Send the whole input, or previous_response_id.",
    "prompt": "Send the prompt's text as instructions.",
    "background": "Wait for the response, or stream it.",
}


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: wire.Text


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: wire.Text = ""
    summary: wire.Text = ""


class _Call(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: wire.Arguments = ""
    input: str = ""

    def plain(self) -> ToolCall:
        arguments = {responses_tools.INPUT: self.input} if self.type == "custom_tool_call" else self.arguments or {}
        return ToolCall(responses_tools.full_name(self.name, self.namespace), arguments, self.call_id)


class _Result(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: wire.Text


_Item = Annotated[_Message | _Reasoning | _Call | _Result, Field(discriminator="type")]


def _as_items(given: Any) -> Any:
    """The input may be one string, and a message need not say that it is one."""
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    if not isinstance(given, list):
        return given
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in given]


class _TextOptions(BaseModel):
    format: openai_fields.Format | None = None


class ResponsesBody(wire.Body):
    """`POST /v1/responses`."""

    input: Annotated[list[_Item], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[responses_tools.Tool] | None = None
    tool_choice: openai_fields.Choice = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    max_output_tokens: PositiveInt | None = None
    stream: bool | None = None
    store: bool | None = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    @property
    def _declared(self) -> dict[str, responses_tools.Declared]:
        return responses_tools.declared(self.tools or [])

    def request(self) -> ModelRequest:
        for name, remedy in _UNSUPPORTED.items():
            if getattr(self, name):
                raise invalid(f"{name}: this is not supported. {remedy}")
        if not (self.input or self.previous_response_id):
            raise invalid("input: there is none. Send a string or a list of items.")
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        answer_format = self.text.format if self.text else None
        return ModelRequest(
            messages=[*instructions, *_messages(self.input)],
            tools=[tool.schema for tool in self._declared.values()],
            choice=openai_fields.tool_choice(self.tool_choice),
            parallel_calls=self.parallel_tool_calls is not False,
            schema=answer_format.json_schema if answer_format else None,
            max_tokens=self.max_output_tokens,
            stream=bool(self.stream),
            previous=self.previous_response_id,
            instructions=len(instructions),
            store=self.store is not False,
        )

    def writer(self, serial: str) -> wire.Writer:
        return ResponseWriter(self.response_id(serial), serial, self.model, self.request(), self._declared)

    @staticmethod
    def response_id(serial: str) -> str:
        return f"resp_{serial}"


def _messages(items: list[_Item]) -> list[Message]:
    """A reply is several items: its reasoning, its text and each of its calls."""
    messages: list[Message] = []
    for is_reply, run in itertools.groupby(items, _is_assistants):
        neighbours = list(run)
        messages += [_reply(neighbours)] if is_reply else map(_other_message, neighbours)
    return messages


def _is_assistants(item: _Item) -> bool:
    return isinstance(item, _Reasoning | _Call) or (isinstance(item, _Message) and item.role == "assistant")


def _reply(items: list[_Item]) -> Message:
    return assistant_message(
        wire.joined(item.content for item in items if isinstance(item, _Message)),
        wire.joined(item.content or item.summary for item in items if isinstance(item, _Reasoning)),
        [item.plain() for item in items if isinstance(item, _Call)],
    )


def _other_message(item: _Item) -> Message:
    if isinstance(item, _Result):
        return {"role": "tool", "content": item.output, "tool_call_id": item.call_id}
    assert isinstance(item, _Message)
    return {"role": "system" if item.role == "developer" else item.role, "content": item.content}
