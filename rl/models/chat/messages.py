"""One form for messages, whichever of the usual ones they came in."""

import json
from typing import Any

from rl.core.errors import UserError
from rl.core.tool_calls import ToolCall
from rl.core.types import REASONING_FIELDS, Message
from rl.models.parsing.reasoning import THINK_TAGS, Markers, split_reasoning

_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")


def standard(message: Message) -> Message:
    """A copy with its content as text, and any separate reasoning in `reasoning_content`."""
    reasoning = next((message[field] for field in REASONING_FIELDS if message.get(field)), "")
    content = message.get("content")
    if isinstance(content, list):
        content, thoughts = _joined_parts(content)
        reasoning = reasoning or thoughts
    plain = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    plain["content"] = "" if content is None else content
    if not plain.get("tool_calls"):  # Parquet gives every message this key, and some templates only look for it.
        plain.pop("tool_calls", None)
    if reasoning and message["role"] == "assistant":
        plain["reasoning_content"] = reasoning
    return plain


def _joined_parts(parts: list[Any]) -> tuple[str, str]:
    texts, thoughts = [], []
    for part in parts:
        kind = "text" if isinstance(part, str) else part.get("type", "text" if "text" in part else None)
        if kind in _TEXT_PARTS:
            texts.append(part if isinstance(part, str) else part["text"])
        elif kind in _REASONING_PARTS:
            thoughts.append(part.get(kind) or part.get("text") or "")
        elif kind is None or not any(medium in kind for medium in ("image", "audio", "video", "file", "document")):
            texts.append(json.dumps(part, ensure_ascii=False, default=str))  # Such as a tool's list of results.
        else:
            raise UserError(
                f"a message holds a part of type {kind}, and Inflight trains on text only.\n"
                "Leave out the rows with images or other media."
            )
    return "\n".join(texts), "\n".join(thoughts)


def calls_of(message: Message) -> list[ToolCall]:
    try:
        return [ToolCall.from_json(call) for call in message.get("tool_calls") or ()]
    except ValueError as error:
        raise UserError(f"the arguments of a tool call are not a JSON object: {error}.\nCorrect them.") from error


def reasoning_and_text(message: Message, markers: Markers | None) -> tuple[str, str]:
    """Of a standard message from the assistant, wherever it holds its reasoning."""
    content, separate = str(message["content"]), str(message.get("reasoning_content") or "").strip()
    # Beside separate reasoning, a closing marker without its opening is a quotation.
    is_marked = not separate or (markers and content.lstrip().startswith(markers.open))
    own = markers if markers and is_marked and not quotes_markers(content, markers) else None
    inline, text = split_reasoning(content, False, own)
    if separate and inline and separate != inline:
        return f"{separate}\n{inline}", text
    return separate or inline, text


def quotes_markers(content: str, markers: Markers) -> bool:
    """Whether the opening marker comes in the middle of the text, before any closing one."""
    before, opening, _ = content.partition(markers.open)
    return bool(opening and before.strip()) and markers.close not in before


def with_parts(message: Message, reasoning: str, text: str) -> Message:
    plain = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": text}
    return plain | {"reasoning_content": reasoning} if reasoning else plain


def meaning(message: Message) -> str:
    """What an assistant's message says, whatever its spacing, order of arguments and ids."""
    reasoning, text = reasoning_and_text(standard(message), THINK_TAGS)
    calls = [(call.name, call.arguments) for call in calls_of(message)]
    return json.dumps([reasoning, text.strip(), calls], sort_keys=True)
