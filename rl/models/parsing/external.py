"""Parsers that others wrote: a tokenizer's response template, or a user's plugin."""

import logging
import re
from collections.abc import Callable
from typing import Any

from rl.core.errors import describe
from rl.core.tool_calls import ParsedReply, Schema, ToolCall
from rl.core.types import REASONING_FIELDS, Message
from rl.models.parsing.arguments import Signatures
from rl.models.parsing.builtin import BuiltinParser, give_ids
from rl.models.parsing.calls import require_renderable

log = logging.getLogger(__name__)

MessageParser = Callable[[str, str, list[Schema] | None], Message]
"""Takes a reply's text, the text of its context and the tools offered. Returns a message in OpenAI's form."""


class ExternalParser:
    """Makes a `MessageParser` safe for sampled text, which may be malformed or cut off at any point."""

    def __init__(self, parse: MessageParser, builtin: BuiltinParser) -> None:
        self._parse, self._builtin = parse, builtin

    def __call__(self, text: str, context: str, tools: list[Schema] | None) -> ParsedReply:
        try:
            parsed = _from_message(self._parse(text, context, tools), tools)
        except Exception as error:
            log.debug("The parser could not read a reply", exc_info=True)
            return self._malformed(text, context, tools, error)
        if parsed.calls and not tools:  # Without tools, no text counts as a call.
            return self._builtin(text, context, None)
        give_ids(parsed.calls, text)
        return parsed

    def _malformed(self, text: str, context: str, tools: list[Schema] | None, error: Exception) -> ParsedReply:
        """The policy is told what was wrong, as for any call that cannot be read."""
        parsed = self._builtin(text, context, None)
        if tools:
            parsed.calls = [ToolCall("", error=describe(error))]
        return parsed


def with_second_opinion(parser: ExternalParser, builtin: BuiltinParser) -> Callable[..., ParsedReply]:
    """A response template knows only the spelling of its chat template, and passes over any other without an error."""

    def parse(text: str, context: str, tools: list[Schema] | None) -> ParsedReply:
        theirs, ours = parser(text, context, tools), builtin(text, context, tools)
        missed = (ours.calls and not theirs.calls) or (ours.reasoning and not theirs.reasoning)
        # Of the text around calls, some keep only the last piece.
        agrees = ours.calls and (ours.calls, ours.reasoning) == (theirs.calls, theirs.reasoning)
        return ours if missed or agrees else theirs

    return parse


def _from_message(message: Message, tools: list[Schema] | None) -> ParsedReply:
    reasoning = next((message[field] for field in REASONING_FIELDS if message.get(field)), "")
    content = message.get("content") or ""
    calls = [ToolCall.from_json(call) for call in message.get("tool_calls") or ()]
    if calls:
        require_renderable(calls)
    signatures = Signatures(tools or [])
    for call in calls:
        for key, value in call.arguments.items():
            if isinstance(value, str) and not signatures.allows_text(call.name, key):
                call.arguments[key] = signatures.typed(call.name, key, value)
    completion = "\n".join(filter(None, [content, *(call.text for call in calls)]))
    return ParsedReply(reasoning.strip(), completion, content, calls)


def response_template_parser(tokenizer: Any, builtin: BuiltinParser) -> MessageParser:
    """The tokenizer's own `parse_response`."""
    any_tag = re.compile(r"[<\[]")

    def parse(text: str, context: str, tools: list[Schema] | None) -> Message:
        if not tools and not any_tag.search(text):  # There is nothing to find, and it would search the whole context.
            plain = builtin(text, context, None)
            return {"content": plain.content, "reasoning_content": plain.reasoning}
        # It is not given the tools, since its casts ignore `$ref` and `enum`.
        return tokenizer.parse_response(text, prefix=context)

    return parse
