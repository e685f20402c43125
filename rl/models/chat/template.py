"""A model's chat template, made to take any messages."""

import functools
import re
from typing import Any

from rl.core.tool_calls import Schema, ToolCall
from rl.core.types import Message
from rl.models.chat import samples
from rl.models.chat.adapting import adapt
from rl.models.chat.dialect import Dialect
from rl.models.chat.probing import find_dialect
from rl.models.chat.tool_messages import HERMES_EXAMPLE


class ChatTemplate:
    """Without a template, a conversation is its messages' text, a line each."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any] | None = None, tools_as_text: bool = False) -> None:
        self.tokenizer = tokenizer
        self._arguments, self._tools_as_text = arguments or {}, tools_as_text
        source = tokenizer.chat_template or ""
        self._source = "\n".join(source.values()) if isinstance(source, dict) else source
        self.exists = bool(self._source)

    @functools.cached_property
    def dialect(self) -> Dialect:
        return find_dialect(self._render, self._source, not self._tools_as_text) if self.exists else Dialect()

    def text(
        self,
        messages: list[Message],
        tools: list[Schema] | None = None,
        open_reply: bool = True,
        thinking: bool = False,
    ) -> str:
        """With `thinking`, the template's reasoning mode is on, whatever its arguments say."""
        example = self._example_call if tools else ""
        arguments = self.dialect.thinking_on if thinking else {}
        return self._render(*adapt(messages, tools, self.dialect, example), open_reply, arguments)

    def _render(
        self, messages: list[Message], tools: list[Schema] | None, open_reply: bool, arguments: dict[str, Any]
    ) -> str:
        if not self.exists:
            return "\n".join(message["content"] for message in messages)
        return self.tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=open_reply, tokenize=False, **self._arguments | arguments
        )

    def reply_alone(self, message: Message, tools: list[Schema] | None = None, thinking: bool = False) -> str:
        """What the template writes for `message` after the header of its turn, in a conversation of its own."""

        def after_question(*replies: Message) -> str:
            text = self.text([samples.USER, *replies], tools, not replies, thinking)
            return text.rpartition(samples.QUESTION)[2]

        nameless = {key: value for key, value in message.items() if key != "name"}  # A name changes the header.
        header, written = self.without_prefill(after_question()), after_question(nameless)
        if not written.startswith(header):  # The prompt is spelled differently from a finished turn.
            header = after_question(samples.reply(samples.ANSWER)).partition(samples.ANSWER)[0]
        return written[self._shared_length(header, written) :]

    @functools.cached_property
    def header(self) -> str:
        """What opens the assistant's turn. It is empty if the template always writes it."""
        prompt, question = self.text([samples.USER]), self.text([samples.USER], open_reply=False)
        return self.without_prefill(prompt.removeprefix(question)) if prompt.startswith(question) else ""

    def without_prefill(self, context: str) -> str:
        """Less the reasoning that the template has opened, or has closed so that there is none."""
        markers = self.dialect.markers
        if markers is None:
            return context
        return re.sub(rf"(?:{markers.empty_block}|{re.escape(markers.open)}\s*)\Z", "", context)

    def _shared_length(self, one: str, other: str) -> int:
        """Of the start that they share, which never ends inside a special token."""
        pairs = enumerate(zip(one, other, strict=False))
        length = next((at for at, (left, right) in pairs if left != right), min(len(one), len(other)))
        cut = (token.start() for token in self.special.finditer(other) if token.start() < length < token.end())
        return next(cut, length)

    @functools.cached_property
    def special(self) -> re.Pattern[str]:
        """Matches the tokens that are never split or merged."""
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    @functools.cached_property
    def _example_call(self) -> str:
        if not self.dialect.native_calls or self.dialect.lists_tools:
            return HERMES_EXAMPLE
        written = self.reply_alone(samples.reply(calls=[ToolCall("NAME", {"ARGUMENT": "VALUE"})]))
        if self.dialect.markers:
            written = re.sub(rf"\A\s*{self.dialect.markers.empty_block}", "", written)
        # The end of the turn is left out, since here it would end the system message.
        end = self.reply_alone(samples.reply(samples.ANSWER)).partition(samples.ANSWER)[2]
        return written.removesuffix(end).strip()
