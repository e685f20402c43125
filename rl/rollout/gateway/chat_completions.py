"""OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from openai.types import CompletionUsage
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from rl.core.tool_calls import ToolCall
from rl.core.types import Message
from rl.rollout.gateway import openai_fields, wire
from rl.rollout.gateway.refusal import Refusal
from rl.rollout.gateway.request import Answer, ModelRequest
from rl.rollout.gateway.wire import Event, Json, Part


class _Function(BaseModel):
    name: str
    arguments: wire.Arguments = ""


class _Call(BaseModel):
    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: wire.Text = ""
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_Call] | None = None

    def plain(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        calls = [ToolCall(c.function.name, c.function.arguments or {}, c.id).to_json() for c in self.tool_calls or ()]
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role} | ({"tool_calls": calls} if calls else {})


class ChatBody(wire.Body):
    """`POST /v1/chat/completions`."""

    messages: list[_Message] = Field(min_length=1)
    tools: list[openai_fields.Function] | None = None
    tool_choice: openai_fields.Choice = None
    parallel_tool_calls: bool | None = None
    response_format: openai_fields.Format | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: wire.Stops = []
    n: Annotated[int, Field(ge=1, le=16)] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    store: bool | None = None

    def request(self) -> ModelRequest:
        return ModelRequest(
            messages=[message.plain() for message in self.messages],
            tools=[function.tool for function in self.tools or ()],
            choice=openai_fields.tool_choice(self.tool_choice),
            parallel_calls=self.parallel_tool_calls is not False,
            schema=self.response_format.json_schema if self.response_format else None,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            replies=self.n or 1,
            stream=bool(self.stream),
            store=self.store is not False,
        )

    def writer(self, serial: str) -> wire.Writer:
        return _Writer(self.response_id(serial), self)

    @staticmethod
    def response_id(serial: str) -> str:
        return f"chatcmpl-{serial}"


class _Writer(wire.Writer):
    def __init__(self, name: str, body: ChatBody) -> None:
        self._body = body
        self._identity = {"id": name, "created": int(time.time()), "model": body.model}
        self._answers: list[Answer] = []

    def begin(self, context_tokens: int) -> Iterator[Event]:
        for choice in range(self._body.n or 1):
            yield self._delta(choice, {"role": "assistant"})

    def add(self, choice: int, part: Part, text: str) -> Iterator[Event]:
        yield self._delta(choice, {"reasoning_content" if part == "reasoning" else "content": text})

    def end(self, answers: list[Answer]) -> Iterator[Event]:
        self._answers = answers
        for choice, answer in enumerate(answers):
            for index, call in enumerate(answer.calls):
                yield self._delta(choice, {"tool_calls": [{"index": index, **call.to_json()}]})
            is_empty = not (answer.content or answer.calls)  # Clients would make that None, and not "".
            yield self._delta(choice, {"content": ""} if is_empty else {}, _finish_reason(answer))
        if (self._body.stream_options or {}).get("include_usage"):
            yield self._chunk(choices=[], usage=self._usage())
        yield "[DONE]"

    def fail(self, refusal: Refusal) -> Iterator[Event]:
        yield openai_fields.error_body(refusal)

    def whole(self) -> ChatCompletion:
        choices = [
            {"index": index, "message": _message(answer), "finish_reason": _finish_reason(answer), "logprobs": None}
            for index, answer in enumerate(self._answers)
        ]
        fields = {"object": "chat.completion", "choices": choices, "usage": self._usage()}
        return ChatCompletion.model_validate(self._head() | fields)

    def _head(self) -> Json:
        return self._identity | ({"system_fingerprint": self.fingerprint} if self.fingerprint else {})

    def _chunk(self, **fields: Any) -> ChatCompletionChunk:
        return ChatCompletionChunk.model_validate(self._head() | {"object": "chat.completion.chunk"} | fields)

    def _delta(self, choice: int, delta: Json, finish_reason: str | None = None) -> ChatCompletionChunk:
        return self._chunk(choices=[{"index": choice, "delta": delta, "finish_reason": finish_reason}])

    def _usage(self) -> CompletionUsage:
        context = self._answers[0].reply.context_tokens
        sampled = sum(answer.reply.sampled_tokens for answer in self._answers)
        return CompletionUsage(prompt_tokens=context, completion_tokens=sampled, total_tokens=context + sampled)


def _message(answer: Answer) -> Message:
    return answer.message | {"content": None} if answer.calls and not answer.content else answer.message


def _finish_reason(answer: Answer) -> str:
    return "tool_calls" if answer.calls and not answer.reply.truncated else answer.reply.finish_reason
