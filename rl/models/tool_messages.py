"""Messages with tool calls, from OpenAI's form to one that a chat template renders."""

import json
from typing import Any

from rl.core.tool_calls import ToolCall
from rl.core.types import END_THINK, THINK, Message, Reply

_OFFER = """You can call these tools:
{tools}
To call one, write:
<tool_call>
{{"name": NAME, "arguments": {{...}}}}
</tool_call>"""


def native(message: Message) -> Message:
    """OpenAI's form has null content beside tool calls, and arguments as JSON text. Templates want neither."""
    if message.get("content") is None:
        message = message | {"content": ""}
    if not message.get("tool_calls"):
        return message
    calls = [
        {**given, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for given, call in zip(message["tool_calls"], _calls(message), strict=True)
    ]
    return message | {"tool_calls": calls}


def spelled_out(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """For a template that knows no tools: schemas, calls and results as plain text."""
    plain: list[Message] = []
    observing = False
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
        if observing and role in ("tool", "user"):  # Some templates want the roles to alternate.
            plain[-1]["content"] += f"\n{content}"
        elif role == "tool":
            plain.append({"role": "user", "content": content})
        elif message.get("tool_calls"):
            reasoning = f"{THINK}{thought}{END_THINK}" if (thought := _reasoning(message)) else ""
            said = "\n".join(filter(None, [content, *(call.text for call in _calls(message))]))
            plain.append({"role": role, "content": reasoning + said})
        else:
            plain.append(message | {"content": content})
        observing = role == "tool"
    if tools:
        offer = _OFFER.format(tools="\n".join(json.dumps(t.get("function", t), ensure_ascii=False) for t in tools))
        opening = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*opening, offer])})
    return plain


def meaning(message: Message) -> str:
    """What an assistant's message says, whatever its spacing, order of arguments and ids."""
    said = Reply(str(message.get("content") or ""))
    calls = [(call.name, call.arguments) for call in _calls(message)]
    return json.dumps([_reasoning(message) or said.reasoning, said.completion.strip(), calls], sort_keys=True)


def _calls(message: Message) -> list[ToolCall]:
    return [ToolCall.from_json(call) for call in message.get("tool_calls") or ()]


def _reasoning(message: Message) -> str:
    return str(message.get("reasoning_content") or "").strip()
