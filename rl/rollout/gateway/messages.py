"""The requests of Anthropic's Messages API."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, model_validator

from rl.core.tool_calls import ToolCall
from rl.core.types import Message
from rl.rollout.gateway import openai_fields, wire
from rl.rollout.gateway.messages_writer import MessageWriter
from rl.rollout.gateway.refusal import invalid
from rl.rollout.gateway.request import ModelRequest, ToolChoice, assistant_message, tool_schema
from rl.rollout.gateway.wire import Json

_BILLING = "x-anthropic-billing-header"


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _Call(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _Result(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: wire.Text = ""


_Block = Annotated[_Text | _Thinking | _Call | _Result, Field(discriminator="type")]


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _without_attribution(system: Any) -> Any:
    """Claude Code begins with a block for billing. Its hash can change, and then no two calls share a prefix."""
    if not isinstance(system, list):
        return system
    return [block for block in system if not (isinstance(block, dict) and str(block.get("text")).startswith(_BILLING))]


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], BeforeValidator(_as_blocks)]

    def plain(self) -> list[Message]:
        """Here the results of calls are part of the user's turn. Templates take each as a message."""
        blocks = self.content
        text = wire.joined(block.text for block in blocks if isinstance(block, _Text))
        if self.role == "assistant":
            reasoning = wire.joined(block.thinking for block in blocks if isinstance(block, _Thinking))
            calls = [ToolCall(block.name, block.input, block.id) for block in blocks if isinstance(block, _Call)]
            return [assistant_message(text, reasoning, calls)]
        results: list[Message] = [
            {"role": "tool", "content": block.content, "tool_call_id": block.tool_use_id}
            for block in blocks
            if isinstance(block, _Result)
        ]
        return [*results, {"role": self.role, "content": text}] if text or not results else results


class _Tool(BaseModel):
    name: str
    description: str | None = None
    input_schema: wire.Parameters

    @model_validator(mode="before")
    @classmethod
    def _is_clients_own(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
            raise ValueError(
                f"the model does not know the built-in tool {str(tool['type'])[:50]}. Give its input_schema"
            )
        return tool


class _Choice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def plain(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,))
        return ToolChoice("required" if self.type == "any" else self.type)


class _OutputOptions(BaseModel):
    format: openai_fields.Format | None = None


class MessagesBody(wire.Body):
    """`POST /v1/messages`, and `POST /v1/messages/count_tokens`."""

    messages: list[_Message] = Field(min_length=1)
    system: Annotated[wire.Text, BeforeValidator(_without_attribution)] = ""
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    output_config: _OutputOptions | None = None
    output_format: openai_fields.Format | None = None
    """Where clients of the beta put `output_config.format`."""
    thinking: Json | None = None
    max_tokens: PositiveInt | None = None
    stop_sequences: wire.Stops = Field(default_factory=list)
    stream: bool | None = None
    store: bool | None = None

    def request(self) -> ModelRequest:
        system = [{"role": "system", "content": self.system}] if self.system else []
        choice = self.tool_choice or _Choice()
        answer_format = (self.output_config and self.output_config.format) or self.output_format
        return ModelRequest(
            messages=[*system, *(plain for message in self.messages for plain in message.plain())],
            tools=[tool_schema(tool.name, tool.description, tool.input_schema) for tool in self.tools or ()],
            choice=choice.plain(),
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=answer_format.json_schema if answer_format else None,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            stream=bool(self.stream),
            store=self.store is not False,
        )

    def writer(self, serial: str) -> wire.Writer:
        if self.messages[-1].role == "assistant":
            raise invalid("messages: a reply cannot be prefilled. End with a message of the user's.")
        # A client that did not ask for thinking takes the first block for the text.
        shows_reasoning = (self.thinking or {}).get("type", "disabled") != "disabled"
        return MessageWriter(self.response_id(serial), self.model, shows_reasoning)

    @staticmethod
    def response_id(serial: str) -> str:
        return f"msg_{serial}"
