"""The text that a model would have to sample for a given message: what supervised training teaches.

A context is always the template's own prompt for a reply, as in a rollout. The reply is never found by comparing two
renderings character by character, because templates move and drop text when a turn is added.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rl.core.errors import UserError
from rl.core.tool_calls import Schema
from rl.core.types import Message
from rl.models.chat.messages import calls_of, quotes_markers, reasoning_and_text, standard, with_parts
from rl.models.chat.template import ChatTemplate
from rl.models.chat.tool_messages import one_call_a_turn
from rl.models.parsing.reasoning import KNOWN_MARKERS
from rl.models.turns import TurnEnds


class PartlyRendered(UserError):
    """The chat template would leave out part of a reply."""


class Exchange(NamedTuple):
    """`reply` ends with the token that ends the turn."""

    context: str
    reply: str


class ReplyWriter:
    """`stops` are the tokens that end sampling, as text."""

    def __init__(self, template: ChatTemplate, ends: TurnEnds, stops: Collection[str]) -> None:
        self._template, self._ends = template, ends
        self._stop = re.compile("|".join(map(re.escape, sorted(filter(None, stops), key=len, reverse=True))) or "(?!)")

    def exchanges(self, messages: list[Message], tools: list[Schema] | None) -> Iterator[Exchange]:
        """One for each of the assistant's messages, except those with `weight: 0`."""
        dialect = self._template.dialect
        messages = [standard(message) for message in messages]
        if dialect.native_calls and not dialect.parallel_calls:
            messages = one_call_a_turn(messages)
        trained = [at for at, m in enumerate(messages) if at and m["role"] == "assistant" and m.get("weight") != 0]
        thinking = any(reasoning_and_text(messages[at], dialect.markers)[0] for at in trained)
        for at in trained:
            yield self._exchange(messages[:at], messages[at], tools, thinking)

    def _exchange(
        self, history: list[Message], message: Message, tools: list[Schema] | None, thinking: bool
    ) -> Exchange:
        context = self._template.text(history, tools, thinking=thinking)
        whole = self._template.text([*history, message], tools, open_reply=False, thinking=thinking)
        if whole.startswith(context):
            # After a tool's result, a template may write a header that its prompt lacks, and that no model samples.
            reply = self.ended(whole[len(context) :].removeprefix(self._template.header), message)
            if self._fits(context, reply) and not self._lost(message, reply) and not self._misplaces_text(message):
                return Exchange(context, reply)

        context, reply = self._composed(context, message, tools, thinking)
        reply = self.ended(reply, message)
        if lost := self._lost(message, reply):
            raise PartlyRendered(
                f"the model's chat template leaves out part of this reply, which would not be learned: {lost[:40]!r}.\n"
                + _remedy(message)
            )
        return Exchange(context, reply)

    def _fits(self, context: str, reply: str) -> bool:
        """Reasoning that the prompt has opened must be closed, and not opened again."""
        markers = self._template.dialect.inline_markers
        is_closed_once = markers.close in reply and not reply.lstrip().startswith(markers.open)
        return is_closed_once or not markers.is_left_open(context)

    def _misplaces_text(self, message: Message) -> bool:
        dialect = self._template.dialect
        has_text = bool(reasoning_and_text(message, dialect.markers)[1].strip())
        return has_text and "tool_calls" in message and dialect.text_beside_calls == "misplaced"

    def _composed(self, context: str, message: Message, tools: list[Schema] | None, thinking: bool) -> Exchange:
        """The reply as the template writes it alone, with the reasoning that fits the end of `context`."""
        template = self._template
        markers = template.dialect.inline_markers
        reasoning, text = reasoning_and_text(message, template.dialect.markers)
        is_prefilled = template.without_prefill(context) != context
        if not is_prefilled and not self._misplaces_text(message):
            alone = template.reply_alone(message, tools, thinking)
            if not self._lost(message, alone):
                return Exchange(context, alone)

        before_calls = text if self._misplaces_text(message) else ""
        answer = template.reply_alone(with_parts(message, "", text.removeprefix(before_calls)), tools, thinking)
        answer = before_calls + re.sub(rf"\A\s*{markers.empty_block}", "", answer)
        if markers.is_left_open(context):  # Even without reasoning, the model must learn to close it.
            answer = re.sub(rf"\A\s*{re.escape(markers.open)}\s*", "", answer)
            return Exchange(context, reasoning + markers.closing + answer)
        if reasoning:
            return Exchange(template.without_prefill(context), markers.around(reasoning) + answer)
        return Exchange(context, answer)

    def ended(self, reply: str, message: Message) -> str:
        """What a template writes after the end of the turn is not the model's to learn."""
        before_end = self.until_end(reply, message)
        if end := self._stop.match(reply, len(before_end)):
            return before_end + end[0]
        end_of_turn = self._ends.calls if message.get("tool_calls") else self._ends.answer
        return reply + (end_of_turn or self._template.tokenizer.eos_token or "")

    def until_end(self, reply: str, message: Message) -> str:
        """`reply` up to the token that ends it, if it has one. The message may itself quote such tokens."""
        own_text = [message.get("content"), message.get("reasoning_content"), *(c.text for c in calls_of(message))]
        quoted = sum(len(self._stop.findall(str(text))) for text in own_text)
        ends = [end.start() for end in self._stop.finditer(reply)]
        return reply[: ends[min(quoted, len(ends) - 1)]] if ends else reply

    def _lost(self, message: Message, reply: str) -> str | None:
        """The first part of `message` that `reply` lacks."""
        every_markers = (self._template.dialect.inline_markers, *KNOWN_MARKERS)
        tags = "|".join(re.escape(tag) for markers in every_markers for tag in (markers.open, markers.close))
        content = str(message["content"])
        pieces = [content] if quotes_markers(content, every_markers[0]) else re.split(tags, content)
        parts = [*pieces, str(message.get("reasoning_content") or "")]
        parts += [call.name for call in calls_of(message)]
        return next((part.strip() for part in parts if part.strip() not in reply), None)


def _remedy(message: Message) -> str:
    if "tool_calls" in message:
        return "It has no place for text beside a tool call. Remove that text, or set rollout.tools_as_text=true."
    return "Give `prompt` and `completion` as formatted text, with chat_template: false."
