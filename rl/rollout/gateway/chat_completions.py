"""OpenAI's chat completions on the wire: requests, replies, streams and errors."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
import xxhash
from pydantic import BaseModel, BeforeValidator, Field

from rl.core.tool_calls import ToolCall
from rl.core.types import Message, Reply


class Refusal(Exception):
    """An answer in the form of OpenAI's errors."""

    def __init__(self, status: int, code: str, message: str, retry_s: int | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_s = status, code, retry_s

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text is supported")
    return "".join(part["text"] for part in content)


class _Function(BaseModel):
    name: str
    arguments: pydantic.Json[dict[str, Any]] | dict[str, Any] | Literal[""] = ""


class _Call(BaseModel):
    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    reasoning_content: str | None = Field(
        None, validation_alias=pydantic.AliasChoices("reasoning_content", "reasoning")
    )
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_Call] | None = None

    def plain(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        calls = [ToolCall(c.function.name, c.function.arguments or {}, c.id).to_json() for c in self.tool_calls or ()]
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role} | ({"tool_calls": calls} if calls else {})


class _Parameters(BaseModel, extra="allow"):
    properties: dict[str, dict[str, Any] | bool] = {}


class _Offered(BaseModel):
    name: str
    parameters: _Parameters | None = None


class _Tool(BaseModel):
    function: _Offered


def _schema(tool: Any) -> Any:
    _Tool.model_validate(tool)
    return tool


class ChatRequest(BaseModel):
    """The fields that count. Sampling settings are the recipe's, so others are ignored."""

    model: str = "policy"
    messages: list[_Message] = Field(min_length=1)
    tools: list[Annotated[dict[str, Any], BeforeValidator(_schema)]] | None = None
    tool_choice: Any = None
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=200)]],
        Field(max_length=16),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop or []),
    ] = []
    n: Annotated[int, Field(ge=1, le=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


def read(model: type[Any], body: bytes) -> Any:
    try:
        return model.model_validate_json(body)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "The body"
        raise Refusal(400, "invalid_request", f"{place}: {fault['msg']}") from error


def completion(name: str, request: ChatRequest, replies: list[Reply]) -> dict[str, Any]:
    sampled, context = sum(reply.sampled_tokens for reply in replies), replies[0].context_tokens
    return {
        "id": name,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_choice(index, reply) for index, reply in enumerate(replies)],
        "usage": {"prompt_tokens": context, "completion_tokens": sampled, "total_tokens": context + sampled},
    }


def _choice(index: int, reply: Reply) -> dict[str, Any]:
    message = reply.message
    if "tool_calls" in message:
        message["content"] = message["content"] or None
        for call in message["tool_calls"]:
            if call["id"] not in reply.text:  # Harnesses expect a call that is repeated to have a new id.
                call["id"] = xxhash.xxh64_hexdigest(call["id"].encode(), reply.context_tokens)[:9]
    else:
        message["content"] = reply.completion
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    reason = "tool_calls" if "tool_calls" in message and not reply.truncated else reply.finish_reason
    return {"index": index, "message": message, "finish_reason": reason, "logprobs": None}


def events(whole: dict[str, Any], request: ChatRequest) -> Iterator[str]:
    """A completion as server-sent events."""
    head = {key: value for key, value in whole.items() if key not in ("choices", "usage")} | {
        "object": "chat.completion.chunk"
    }
    chunks = []
    for choice in whole["choices"]:
        message = dict(choice["message"])
        calls = [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(message.pop("tool_calls", ()))]
        for delta in (message, *calls, {}):
            reason = None if delta else choice["finish_reason"]
            chunks.append(head | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": reason}]})
    if (request.stream_options or {}).get("include_usage"):
        chunks.append(head | {"choices": [], "usage": whole["usage"]})
    for data in (*map(json.dumps, chunks), "[DONE]"):
        yield f"data: {data}\n\n"
