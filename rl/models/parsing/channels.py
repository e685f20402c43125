"""Replies that are a series of messages, each with a header that says whom it is for."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rl.core.tool_calls import ToolCall, as_arguments
from rl.models.parsing.arguments import Signatures
from rl.models.parsing.call_bodies import json_objects
from rl.models.parsing.calls import KNOWN_FORMATS, find_calls, read_calls

_ADDRESSED = re.compile(r"\s*(?:to=[^\s<]+\s*)?(?:<\|channel\|>|<\|message\|>)")
_ADDRESSED_BREAK = re.compile(r"<\|(?:end|eom|call|return)\|>\s*(?:<\|start\|>assistant)?|<\|start\|>assistant")
_TYPED = re.compile(r"\s*[\w.-]*<\|content_(thinking|text|invoke_tool_json)\|>")
_TYPED_BREAK = re.compile(r"<\|end_message\|>(?:<\|message_model\|>)?")


class Segment(NamedTuple):
    """One of a reply's messages. `tool` is the recipient of a call, if the header names it."""

    kind: Literal["reasoning", "text", "call"]
    body: str
    tool: str = ""


def segments_of(text: str) -> list[Segment] | None:
    """None if the reply is not written in this way."""
    if _ADDRESSED.match(text):
        return list(_addressed(text))
    if _TYPED.match(text):
        return list(_typed(text))
    return None


def _addressed(text: str) -> Iterator[Segment]:
    """gpt-oss's Harmony format and its relatives: `<|channel|>analysis<|message|>` or `to=self<|message|>`."""
    for message in _ADDRESSED_BREAK.split(text):
        header, began, body = message.partition("<|message|>")
        addressed = re.search(r"to=([^\s<]+)", header)
        recipient = addressed[1] if addressed else ""
        is_call = recipient not in ("", "self", "user", "commentary")
        if not began:
            yield from [Segment("call", header)] * is_call  # It cannot be read, and the policy is told so.
        elif is_call:
            yield Segment("call", body, recipient.removeprefix("functions."))
        elif recipient == "self" or "<|channel|>analysis" in header:
            yield Segment("reasoning", body)
        else:
            yield Segment("text", body)


def _typed(text: str) -> Iterator[Segment]:
    """`<|content_thinking|>`, `<|content_text|>` or `add<|content_invoke_tool_json|>`."""
    for message in _TYPED_BREAK.split(text):
        header = _TYPED.match(message)
        if not header:
            continue
        body = message[header.end() :]
        if header[1] == "thinking":
            yield Segment("reasoning", body)
        else:
            yield Segment("text" if header[1] == "text" else "call", body)


def calls_in(segment: Segment, tools: Signatures) -> list[ToolCall]:
    def arguments_only(body: str, _: Signatures) -> Iterator[ToolCall]:
        yield ToolCall(segment.tool, as_arguments(body))

    if segment.body.lstrip().startswith("<") and (marked := find_calls(segment.body, tools, KNOWN_FORMATS)[1]):
        return marked
    return read_calls(arguments_only if segment.tool else json_objects, segment.body, tools)
