"""Rewriting messages so that a chat template renders all of them. Templates drop what they do not know."""

from rl.core.tool_calls import Schema
from rl.core.types import Message
from rl.models.chat import tool_messages
from rl.models.chat.dialect import Dialect
from rl.models.chat.messages import reasoning_and_text, standard, with_parts


def adapt(
    messages: list[Message], tools: list[Schema] | None, dialect: Dialect, example: str = tool_messages.HERMES_EXAMPLE
) -> tuple[list[Message], list[Schema] | None]:
    """The messages and tools to give to the template. `example` shows a call, if the template does not."""
    messages = [standard(message) for message in messages]
    if not dialect.developer:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]

    if tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _native(messages, dialect) if dialect.native_calls else tool_messages.spelled_out(messages)
    if tools and not (dialect.native_calls and dialect.lists_tools):
        messages, tools = tool_messages.with_offer(messages, tools, example), None
    elif tools and not dialect.bare_schemas:
        tools = [tool_messages.wrapped(tool) for tool in tools]

    if not dialect.system_before_result and messages[-1]["role"] == "tool":
        messages = _without_system(messages, keep_first=False)
    elif dialect.system != "anywhere":
        messages = _without_system(messages, keep_first=dialect.system == "first")
    messages = [_reply(m, dialect) if m["role"] == "assistant" else m for m in messages]
    if dialect.content_parts:
        messages = [m | {"content": _as_parts(m["content"])} for m in messages]
    return messages, tools or None


def _native(messages: list[Message], dialect: Dialect) -> list[Message]:
    if not dialect.parallel_calls:
        messages = tool_messages.one_call_a_turn(messages)
    if not dialect.user_after_result:
        messages = tool_messages.without_user_after_result(messages)
    return tool_messages.linked(messages, dialect)


def _without_system(messages: list[Message], keep_first: bool) -> list[Message]:
    """A system message that the template has no place for joins its neighbour, or becomes the user's."""
    turns: list[Message] = []
    is_joinable = False  # Whether the last turn holds nothing but system text, in the user's role.
    for message in messages:
        role, last = message["role"], turns[-1]["role"] if turns else None
        if (role == "system" and last in ("system", "user")) or (role == "user" and is_joinable):
            turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}\n\n{message['content']}"}
            is_joinable = is_joinable and role == "system"
        elif role == "system" and (turns or not keep_first):
            turns.append({"role": "user", "content": message["content"]})
            is_joinable = True
        else:
            turns.append(message)
            is_joinable = False
    return turns


def _reply(message: Message, dialect: Dialect) -> Message:
    """Puts the reasoning where the template looks for it."""
    reasoning, text = reasoning_and_text(message, dialect.markers)
    if "tool_calls" in message and dialect.text_beside_calls != "kept" and dialect.reasoning_field:
        reasoning, text = "\n\n".join(filter(None, [reasoning, text.strip()])), ""
    elif dialect.inline_reasoning and "reasoning_content" not in message:
        reasoning, text = "", message["content"]
    if not (text or dialect.empty_replies or "tool_calls" in message):
        text = " "

    if not reasoning:
        return with_parts(message, "", text)
    if dialect.reasoning_field is None:
        return with_parts(message, "", dialect.inline_markers.around(reasoning) + text)
    if dialect.reasoning_field == "content":
        parts = [{"type": "thinking", "thinking": reasoning}, *_as_parts(text)]
        return with_parts(message, "", "") | {"content": parts}
    return with_parts(message, "", text) | {dialect.reasoning_field: reasoning}


def _as_parts(content: object) -> list[object]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
