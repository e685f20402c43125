"""Tool calls, their results and the tools' schemas, in a form that a chat template renders."""

import json
import re

import xxhash

from rl.core.tool_calls import Schema, ToolCall
from rl.core.types import Message
from rl.models.chat.dialect import Dialect
from rl.models.chat.messages import calls_of

HERMES_EXAMPLE = '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'


def with_offer(messages: list[Message], tools: list[Schema], example: str) -> list[Message]:
    """For a template that does not list the tools: their schemas, and an example of a call, in the system message."""
    schemas = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    offer = f"You can call these tools:\n{schemas}\nTo call one, write:\n{example}"
    first, *others = messages
    if first["role"] == "system":
        return [{"role": "system", "content": f"{first['content']}\n\n{offer}"}, *others]
    return [{"role": "system", "content": offer}, *messages]


def wrapped(tool: Schema) -> Schema:
    """With all that OpenAI's form allows, since templates fail on what is missing."""
    function = tool.get("function", tool)
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: value for key, value in defaults.items() if function.get(key) is None}
    return (tool if "function" in tool else {"type": "function"}) | {"function": function | missing}


def spelled_out(messages: list[Message]) -> list[Message]:
    """For a template that knows no tools: calls and results as plain text."""
    plain: list[Message] = []
    observing = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
        if observing and role in ("tool", "user"):  # Some templates want the roles to alternate.
            plain[-1]["content"] += f"\n{content}"
        elif role == "tool":
            plain.append({"role": "user", "content": content})
        elif "tool_calls" in message:
            said = "\n".join(filter(None, [content, *(call.text for call in calls_of(message))]))
            plain.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": said})
        else:
            plain.append(dict(message))
        observing = role == "tool"
    return plain


def linked(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Each call has an id that the template accepts, and each result has the id and name of its call."""
    result: list[Message] = []
    unanswered: list[tuple[str, ToolCall]] = []  # With the id that it came with.
    count = 0
    for message in messages:
        if "tool_calls" in message:
            unanswered = []
            for call in calls_of(message):
                unanswered.append((call.id, ToolCall(call.name, call.arguments, _acceptable_id(call, count, dialect))))
                count += 1
            message = message | {"tool_calls": [_for_template(call, dialect) for _, call in unanswered]}
        elif message["role"] == "tool" and unanswered:
            ids = [given for given, _ in unanswered]
            _, call = unanswered.pop(ids.index(message["tool_call_id"]) if message.get("tool_call_id") in ids else 0)
            message = message | {"tool_call_id": call.id, "name": message.get("name") or call.name}
        result.append(message)
    return result


def _acceptable_id(call: ToolCall, count: int, dialect: Dialect) -> str:
    if dialect.call_ids == "named":
        return call.id if f"{call.name}:" in call.id else f"functions.{call.name}:{count}"
    if call.id and (dialect.call_ids == "any" or re.fullmatch(r"[a-zA-Z0-9]{9}", call.id)):
        return call.id
    return xxhash.xxh64_hexdigest(f"{call.id or call.text}".encode(errors="replace"), count)[:9]


def _for_template(call: ToolCall, dialect: Dialect) -> Message:
    if dialect.arguments_as_text:
        return call.to_json()
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """For a template that takes no parallel calls: each call is a turn of its own, followed by its result."""
    turns: list[Message] = []
    rest = list(reversed(messages))
    while rest:
        message = rest.pop()
        calls = message.get("tool_calls") or []
        if len(calls) < 2:
            turns.append(message)
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for call in calls:
            turns.append(message | {"tool_calls": [call]})
            turns += _take_result(results, call)
            # What the assistant said and thought belongs to its first call.
            message = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": ""}
        turns += results
    return turns


def _take_result(results: list[Message], call: Message) -> list[Message]:
    ids = [result.get("tool_call_id") for result in results]
    return [results.pop(ids.index(call.get("id")) if call.get("id") in ids else 0)] if results else []


def without_user_after_result(messages: list[Message]) -> list[Message]:
    """Such a message, as when a call could not be read, joins the result before it."""
    turns: list[Message] = []
    for message in messages:
        if message["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}\n\n{message['content']}"}
        else:
            turns.append(message)
    return turns
