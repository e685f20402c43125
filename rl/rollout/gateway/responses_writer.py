"""The responses of OpenAI's Responses API, and the events that stream one."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from openai.types import responses as sdk

from rl.core.tool_calls import ToolCall
from rl.rollout.gateway.refusal import Refusal
from rl.rollout.gateway.request import Answer, ModelRequest
from rl.rollout.gateway.responses_tools import INPUT, Declared
from rl.rollout.gateway.wire import Event, Json, Part, Writer

_EVENTS: dict[str, Any] = {
    "created": sdk.ResponseCreatedEvent,
    "in_progress": sdk.ResponseInProgressEvent,
    "output_item.added": sdk.ResponseOutputItemAddedEvent,
    "content_part.added": sdk.ResponseContentPartAddedEvent,
    "reasoning_text.delta": sdk.ResponseReasoningTextDeltaEvent,
    "reasoning_text.done": sdk.ResponseReasoningTextDoneEvent,
    "output_text.delta": sdk.ResponseTextDeltaEvent,
    "output_text.done": sdk.ResponseTextDoneEvent,
    "function_call_arguments.delta": sdk.ResponseFunctionCallArgumentsDeltaEvent,
    "function_call_arguments.done": sdk.ResponseFunctionCallArgumentsDoneEvent,
    "custom_tool_call_input.delta": sdk.ResponseCustomToolCallInputDeltaEvent,
    "custom_tool_call_input.done": sdk.ResponseCustomToolCallInputDoneEvent,
    "content_part.done": sdk.ResponseContentPartDoneEvent,
    "output_item.done": sdk.ResponseOutputItemDoneEvent,
    "completed": sdk.ResponseCompletedEvent,
    "incomplete": sdk.ResponseIncompleteEvent,
    "failed": sdk.ResponseFailedEvent,
}


class _Spelling(NamedTuple):
    """How the API writes reasoning or a message, with the fields that it requires at each level."""

    id_prefix: str
    content_type: str
    of_item: Json
    of_content: Json
    of_text_events: Json


_SPELLINGS: dict[Part, _Spelling] = {
    "reasoning": _Spelling("rs", "reasoning_text", {"type": "reasoning", "summary": []}, {}, {}),
    "content": _Spelling(
        "msg", "output_text", {"type": "message", "role": "assistant"}, {"annotations": []}, {"logprobs": []}
    ),
}


class _TextItem:
    """An item of reasoning or a message, while text is being added to it."""

    def __init__(self, part: Part, name: str) -> None:
        self.part, self.text, self.spelling = part, "", _SPELLINGS[part]
        self.id = f"{self.spelling.id_prefix}_{name}"

    def content(self) -> Json:
        return {"type": self.spelling.content_type, "text": self.text} | self.spelling.of_content

    def item(self, status: str) -> Json:
        content = [] if status == "in_progress" else [self.content()]
        return self.spelling.of_item | {"id": self.id, "status": status, "content": content}


class ResponseWriter(Writer):
    """Each item is opened, filled and closed before the next."""

    def __init__(self, name: str, serial: str, model: str, request: ModelRequest, tools: dict[str, Declared]) -> None:
        self._serial, self._tools = serial, tools
        self._fields: Json = {"id": name, "object": "response", "created_at": int(time.time()), "model": model}
        self._fields |= _echo(request) | {"status": "in_progress", "error": None, "incomplete_details": None}
        self._output: list[Json] = []
        self._open: _TextItem | None = None
        self._numbers = itertools.count()

    def begin(self, context_tokens: int) -> Iterator[Event]:
        yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def add(self, choice: int, part: Part, text: str) -> Iterator[Event]:
        if not self._open or self._open.part != part:
            yield from self._close("completed")
            self._open = _TextItem(part, f"{self._serial}_{len(self._output)}")
            yield self._item_event("output_item.added", item=self._open.item("in_progress"))
            yield self._text_event("content_part.added", part=self._open.content())
        self._open.text += text
        spelling = self._open.spelling
        yield self._text_event(f"{spelling.content_type}.delta", delta=text, **spelling.of_text_events)

    def end(self, answers: list[Answer]) -> Iterator[Event]:
        (answer,) = answers
        status = "incomplete" if answer.reply.truncated else "completed"
        if not (answer.content or answer.calls):  # Without a message, an agent's loop would ask again and again.
            yield from self.add(0, "content", "")
        yield from self._close(status)
        for call in answer.calls:
            yield from self._call(call)
        details = {"reason": "max_output_tokens"} if answer.reply.truncated else None
        self._fields |= {"status": status, "incomplete_details": details, "usage": _usage(answer)}
        if self.fingerprint:
            self._fields["system_fingerprint"] = self.fingerprint
        yield self._event(status, response=self.whole())

    def fail(self, refusal: Refusal) -> Iterator[Event]:
        self._fields |= {"status": "failed", "error": {"code": "server_error", "message": str(refusal)}}
        yield self._event("failed", response=self.whole())

    def whole(self) -> sdk.Response:
        return sdk.Response.model_validate(self._fields | {"output": self._output})

    def _close(self, status: str) -> Iterator[Event]:
        if not self._open:
            return
        spelling = self._open.spelling
        yield self._text_event(f"{spelling.content_type}.done", text=self._open.text, **spelling.of_text_events)
        yield self._text_event("content_part.done", part=self._open.content())
        yield from self._finish(self._open.item(status))
        self._open = None

    def _call(self, call: ToolCall) -> Iterator[Event]:
        tool = self._tools.get(call.name) or Declared({}, call.name, None, False)  # The client refuses one made up.
        if tool.is_custom:
            kind, field, text = "custom_tool_call", "input", str(call.arguments.get(INPUT, ""))
        else:
            kind, field, text = "function_call", "arguments", call.to_json()["function"]["arguments"]
        item = {"type": kind, "id": f"fc_{self._serial}_{len(self._output)}", "call_id": call.id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        yield self._item_event("output_item.added", item=item | {field: "", "status": "in_progress"})
        yield self._item_event(f"{kind}_{field}.delta", item_id=item["id"], delta=text)
        yield self._item_event(f"{kind}_{field}.done", item_id=item["id"], name=tool.name, **{field: text})
        yield from self._finish(item | {field: text, "status": "completed"})

    def _finish(self, item: Json) -> Iterator[Event]:
        yield self._item_event("output_item.done", item=item)
        self._output.append(item)

    def _text_event(self, kind: str, **fields: Any) -> Event:
        assert self._open is not None
        return self._item_event(kind, item_id=self._open.id, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> Event:
        return self._event(kind, output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        return _EVENTS[kind](type=f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _echo(request: ModelRequest) -> Json:
    """The settings that a response repeats."""
    return {
        "instructions": request.messages[0]["content"] if request.instructions else None,
        "previous_response_id": request.previous,
        "max_output_tokens": request.max_tokens,
        "parallel_tool_calls": request.parallel_calls,
        "tool_choice": request.choice.mode,
        "tools": [{"type": "function", **tool["function"]} for tool in request.tools],
    }


def _usage(answer: Answer) -> Json:
    """Cached and reasoning tokens are not counted apart, but clients require the fields."""
    context, sampled = answer.reply.context_tokens, answer.reply.sampled_tokens
    return {
        "input_tokens": context,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": sampled,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": context + sampled,
    }
