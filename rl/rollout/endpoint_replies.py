"""Reading a hosted API's chat completion as a `Reply`."""

import json
from collections.abc import Sequence
from typing import Any

from rl.core.tool_calls import ParsedReply, Schema, ToolCall
from rl.core.types import END_THINK, THINK, Reply
from rl.models.parsing.builtin import BuiltinParser, give_ids


class Withheld(Exception):
    """The provider's content filter let nothing of the reply through."""


def read_completion(response: str, tools: list[Schema] | None, stops: Sequence[str]) -> Reply:
    """The content is cut at the first of `stops`, for a model that cannot be told to stop there."""
    completion = json.loads(response)
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    message = choice["message"]
    whole = _joined(_text(message.get("content")), message.get("refusal"))
    content = min((whole.partition(stop)[0] for stop in stops), key=len, default=whole)
    calls = message.get("tool_calls") or []
    if choice.get("finish_reason") == "content_filter" and not (whole or calls):
        raise Withheld

    reasoning = _reasoning(message)
    thought = f"{THINK}{reasoning}{END_THINK}" if reasoning else ""
    reply = Reply(
        thought + _joined(content, *map(_call_text, calls)),
        "length" if choice.get("finish_reason") == "length" and content == whole else "stop",
        tools=tools,
        context_tokens=usage.get("prompt_tokens") or 0,
        sampled_tokens=usage.get("completion_tokens") or 0,
    )
    if calls and tools:  # Read back from the text, they would lose their ids.
        reply.parsed = _parsed(thought + content, calls, tools).to_json()
    return reply


def _joined(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))


def _text(content: Any) -> str:
    """Content is text, or a list of parts. Parts of other kinds, such as references, are left out."""
    if not isinstance(content, list):
        return _joined(content)
    return _joined(*(part if isinstance(part, str) else part.get("text") or part.get("refusal") for part in content))


def _reasoning(message: dict[str, Any]) -> str:
    parts = message["content"] if isinstance(message.get("content"), list) else []
    in_parts = _joined(*(_text(part.get("thinking")) for part in parts if isinstance(part, dict)))
    return message.get("reasoning_content") or message.get("reasoning") or in_parts


def _call_text(call: dict[str, Any]) -> str:
    """As the model wrote it, so that arguments which are not JSON stay a malformed call."""
    return f"<tool_call>\n{json.dumps({key: call['function'].get(key) for key in ('name', 'arguments')})}\n</tool_call>"


def _parsed(text: str, calls: list[dict[str, Any]], tools: list[Schema]) -> ParsedReply:
    parsed = BuiltinParser().read(text, False, tools)
    for call in calls:
        parsed.completion = _joined(parsed.completion, _call_text(call))
        try:
            parsed.calls.append(ToolCall.from_json(call))
        except ValueError as error:
            parsed.calls.append(ToolCall(call["function"]["name"], id=call.get("id") or "", error=str(error)))
            parsed.content = _joined(parsed.content, _call_text(call))
    give_ids(parsed.calls, parsed.completion)
    return parsed
