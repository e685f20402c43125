"""From the ways in which data sets write a conversation to messages in OpenAI's form. Faults raise `ValueError`."""

import ast
import json
import re
from typing import Any

from rl.core.tool_calls import Schema, as_arguments
from rl.core.typed import text_of
from rl.core.types import REASONING_FIELDS, Message
from rl.data.columns import column_name, is_blank

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model", "chatgpt", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
_SPEAKERS = ("system", "developer", "user", "assistant", "tool", *_CALLING_ROLES)
_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def decoded(value: Any) -> Any:
    """Tables hold lists and mappings as text: JSON, or as Python prints them."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError):
            raise ValueError(f"it is not JSON: {error}") from error


def is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) else [value]
    return bool(turns) and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def messages_of(value: Any) -> list[Message]:
    turns = decoded(value)
    turns = [turns] if is_chat(turns) and isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("each message must be an object")
    messages: list[Message] = []
    for given in turns:
        turn, last = _message(given), messages[-1] if messages else {}
        # ShareGPT gives what the assistant says, and each of its calls, a turn of its own.
        if given.get("from", given.get("role")) in _CALLING_ROLES and last.get("role") == "assistant":
            last["tool_calls"] = [*last.get("tool_calls", ()), *turn.get("tool_calls", ())]
        else:
            messages.append(turn)
    return messages


def _message(turn: dict[str, Any]) -> Message:
    message = {column_name(key): value for key, value in turn.items() if value is not None}
    if "role" not in message and "from" in message:
        speaker, said = message.pop("from"), message.pop("value", None)
        if _ROLES.get(column_name(speaker), column_name(speaker)) not in _SPEAKERS:
            raise ValueError(f"a turn is from {speaker!r}, and not from human, gpt, system or a tool")
        kept = {key: message[key] for key in ("weight", "loss", "tool_calls", *REASONING_FIELDS) if key in message}
        message = {"role": speaker} | ({} if said is None else {"content": said}) | kept
    if not isinstance(message.get("role"), str):
        raise ValueError("a message has no role")
    role = column_name(message["role"])
    if role in _CALLING_ROLES:
        role, message["tool_calls"] = "assistant", message.pop("content", None)
    if "function_call" in message:
        message["tool_calls"] = message.pop("function_call")
    if "tool_calls" in message:
        calls = _calls(message.pop("tool_calls"))
        message |= {"tool_calls": calls} if calls else {}
    if "content" not in message and not any(key in message for key in ("tool_calls", *REASONING_FIELDS)):
        raise ValueError("a message has no content")
    if "weight" in message or "loss" in message:
        message["weight"] = _weight(message.pop("loss", message.get("weight")))
    content = message.get("content", "")
    return message | {"role": _ROLES.get(role, role), "content": _content(content)}


def _content(content: Any) -> Any:
    return content if isinstance(content, list) else text_of(content)


def _weight(value: Any) -> float:
    text = str(value).strip().lower()
    weight = float({"false": "0", "true": "1"}.get(text, text))
    return int(weight) if weight.is_integer() else weight


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = None if is_blank(value) else decoded(value)
    found = []
    for call in map(decoded, calls if isinstance(calls, list) else [calls] if calls else []):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise ValueError("a tool call has no name")
        arguments = function.get("arguments", function.get("parameters"))
        try:
            as_arguments(arguments)
        except ValueError as error:
            raise ValueError(f"the arguments of a call to {function['name']} are no JSON object: {error}") from error
        own = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
        found.append(call if "function" in call else own | ({"id": call["id"]} if "id" in call else {}))
    return found


def tools_of(value: Any) -> list[Schema]:
    tools = decoded(value)
    schemas = [decoded(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(schema, dict) and "name" in schema.get("function", schema) for schema in schemas):
        raise ValueError("each tool must be a JSON schema with a name")
    return schemas


def history_of(value: Any) -> list[Message]:
    """Alpaca's pairs of a question and its reply, or messages."""
    turns = decoded(value)
    if is_chat(turns):
        return messages_of(turns)
    if not isinstance(turns, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        raise ValueError("it must list pairs of a question and its reply")
    return [
        {"role": role, "content": text_of(said)}
        for pair in turns
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]


def transcript_of(text: str) -> list[Message] | None:
    """The turns of a text such as those of HH-RLHF. None if it is no such text."""
    before, *parts = _TRANSCRIPT_TURN.split(text)
    speakers, texts = parts[::2], parts[1::2]
    if before or speakers[:1] != ["Human"] or "Assistant" not in speakers:
        return None
    roles = ["user" if speaker == "Human" else "assistant" for speaker in speakers]
    return [{"role": role, "content": said.strip()} for role, said in zip(roles, texts, strict=True)]
