"""Finding a chat template's dialect by rendering made-up messages with it, so that no family needs code of its own."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Callable
from typing import Any

from rl.core.tool_calls import Schema, ToolCall
from rl.core.types import REASONING_FIELDS, Message
from rl.models.chat import samples
from rl.models.chat.adapting import adapt
from rl.models.chat.dialect import Dialect
from rl.models.chat.samples import ANSWER, CALLS, INSTRUCTION, QUESTION, REASONING, RESULT, TOOLS, USER, reply, said
from rl.models.parsing.reasoning import KNOWN_MARKERS, TAG, THINK_TAGS, Markers

log = logging.getLogger(__name__)

Render = Callable[[list[Message], list[Schema] | None, bool, dict[str, Any]], str]
"""The template itself: messages, tools, whether to open a reply, and further arguments."""

# Each argument that turns reasoning on and off, with those two values.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("reasoning_effort", "high", "none"),
)


def find_dialect(render: Render, source: str, native_calls: bool) -> Dialect:
    """`source` is the template's own text. Without `native_calls`, calls are spelled out whatever it can do."""
    probe = _Probe(render)
    probe.find_message_forms()
    probe.find_thinking_switch()
    if native_calls:
        probe.find_call_forms()
    probe.find_reasoning_field()
    probe.find_markers(source)
    probe.find_text_beside_calls()
    return probe.dialect


class _Probe:
    """Each step changes `dialect`, and relies on the steps before it."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self.dialect = Dialect()

    def _set(self, **changes: Any) -> None:
        self.dialect = dataclasses.replace(self.dialect, **changes)

    def _text(
        self,
        messages: list[Message],
        tools: list[Schema] | None = None,
        open_reply: bool = False,
        arguments: dict[str, Any] | None = None,
        **trying: Any,
    ) -> str:
        """Empty if the template refuses. `trying` changes the dialect for this one rendering."""
        dialect = dataclasses.replace(self.dialect, **trying)
        try:
            return self._render(*adapt(messages, tools, dialect), open_reply, dialect.thinking_on | (arguments or {}))
        except Exception:  # A template is a program, and can raise anything.
            log.debug("The chat template refused a probe", exc_info=True)
            return ""

    def find_message_forms(self) -> None:
        answered = [USER, reply(ANSWER)]
        if ANSWER not in self._text(answered) and ANSWER in self._text(answered, content_parts=True):
            self._set(content_parts=True)

        system = said("system", INSTRUCTION)
        if INSTRUCTION not in self._text([system, USER], open_reply=True):
            self._set(system="nowhere")
        elif INSTRUCTION not in self._text([said("system", "Be brief."), *answered, system, USER], open_reply=True):
            self._set(system="first")
        self._set(
            developer=INSTRUCTION in self._text([said("developer", INSTRUCTION), USER], open_reply=True),
            empty_replies=bool(self._text([USER, reply(), USER], open_reply=True)),
        )

    def find_thinking_switch(self) -> None:
        default = self._text([USER], open_reply=True)
        for key, *values in _SWITCHES:
            on, off = (self._text([USER], open_reply=True, arguments={key: value}) for value in values)
            if on and on != default and off == default:
                self._set(thinking_on={key: values[0]})
                return

    def find_call_forms(self) -> None:
        # Real data has ids such as this, or none.
        call = ToolCall(CALLS[0].name, CALLS[0].arguments, "call_0")
        for as_text, ids in itertools.product((False, True), ("any", "nine_characters", "named")):
            form = {"native_calls": True, "arguments_as_text": as_text, "call_ids": ids}
            if self._writes([call], **form):
                self._set(**form)
                break
        else:
            return

        used = [USER, reply(calls=[call]), *samples.results([call])]
        self._set(
            parallel_calls=self._writes(CALLS),
            user_after_result=INSTRUCTION in self._text([*used, said("user", INSTRUCTION)], TOOLS, True),
            system_before_result=INSTRUCTION in self._text([said("system", INSTRUCTION), *used], TOOLS, True),
            lists_tools=samples.DESCRIPTION in self._text([USER], TOOLS, True),
            bare_schemas=call.name in self._text([USER], [{"name": call.name}], True),
        )

    def _writes(self, calls: list[ToolCall], **trying: Any) -> bool:
        """Whether the calls and their results all reach the text."""
        # Under another name, so that a result's header cannot stand in for a call that lacks the tool's.
        results = [result | {"name": "Sampletool"} for result in samples.results(calls)]
        text = self._text([USER, reply(calls=calls), *results], TOOLS, True, **trying)
        written, answered, _ = text.rpartition(QUESTION)[2].partition(f"{RESULT}{len(calls) - 1}")
        words = [word for call in calls for word in (call.name, *call.arguments.values())]
        # A template that expects JSON text prints a dict in Python's way.
        is_repr = f"{calls[0].arguments!r}" in written and not trying.get("arguments_as_text")
        return bool(answered) and all(word in written for word in words) and not is_repr

    def find_reasoning_field(self) -> None:
        answer, calls = [USER, reply(ANSWER, REASONING)], [USER, reply("", REASONING, CALLS[:1])]
        for messages, field in itertools.product((answer, calls), (*REASONING_FIELDS, "tool_plan", "content")):
            text = self._text(messages, reasoning_field=field)
            # A template that knows no parts prints the list in Python's way, or as JSON.
            if REASONING in text and not re.search(rf"""thinking['"]: ['"]{REASONING}""", text):
                self._set(reasoning_field=field)
                return

    def find_markers(self, source: str) -> None:
        prompt = self._text([USER], open_reply=True).rpartition(QUESTION)[2]
        plain, _, after = self._text([USER, reply(ANSWER)]).rpartition(QUESTION)[2].partition(ANSWER)
        markers = self._written_markers(prompt, plain) or _mentioned_markers(source, prompt)
        self._set(markers=markers, answer_tags=_answer_tags(plain, after, markers))

        is_understood = markers is None or markers.open == THINK_TAGS.open
        if self.dialect.reasoning_field:
            for calls in (None, CALLS[:1]):
                inline = self._text([USER, reply(THINK_TAGS.around(REASONING) + ANSWER, calls=calls)])
                is_understood &= inline == self._text([USER, reply(ANSWER, REASONING, calls)])
        self._set(inline_reasoning=is_understood)

    def _written_markers(self, prompt: str, plain: str) -> Markers | None:
        """`prompt` opens a reply, and `plain` comes before an answer without reasoning."""
        if not self.dialect.reasoning_field:
            return None
        before, is_written, after = self._text([USER, reply(ANSWER, REASONING)]).partition(REASONING)
        if is_written:
            closing = after.partition(ANSWER)[0]
        else:  # It keeps reasoning only beside calls.
            before, _, after = self._text([USER, reply("", REASONING, CALLS[:1])]).partition(REASONING)
            tag = re.match(rf"\s*(?:{TAG})\s*", after)
            closing = tag[0] if tag else ""

        before = before.rpartition(QUESTION)[2]
        opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if not opening.strip():  # The prompt has opened the reasoning itself.
            tag = re.search(rf"(?:{TAG})[^<>\[\]]*$", before)
            opening = tag[0] if tag else ""
        if plain.startswith(prompt) and opening.strip() not in plain:  # What begins every answer is no part of this.
            closing = closing.removesuffix(plain.removeprefix(prompt)) or closing
        return Markers(opening, closing) if opening.strip() and closing.strip() else None

    def find_text_beside_calls(self) -> None:
        if not self.dialect.native_calls:
            return
        text = self._text([USER, reply(ANSWER, REASONING, CALLS[:1]), *samples.results(CALLS[:1])], TOOLS, True)
        if ANSWER not in text.partition(RESULT)[0]:
            self._set(text_beside_calls="misplaced" if ANSWER in text else "dropped")


def _mentioned_markers(source: str, prompt: str) -> Markers | None:
    """For a template that never writes reasoning, but opens it or removes it from earlier turns."""
    named = re.findall(r"</((?:\w+:)?(?:think|thought|reason)\w*)>", source)
    candidates = [*KNOWN_MARKERS, *(Markers(f"<{name}>", f"</{name}>") for name in named)]
    markers = next((m for m in candidates if m.close in source or m.is_left_open(prompt)), None)
    if markers and markers.open.endswith(">") and prompt.endswith(f"{markers.open}\n"):
        return Markers(f"{markers.open}\n", f"\n{markers.close}\n\n")
    return markers


def _answer_tags(plain: str, after: str, markers: Markers | None) -> tuple[str, str]:
    """A pair of tags around each answer, such as `<answer>` and `</answer>`. The prompt may hold the first."""
    opening = re.search(rf"({TAG})\s*$", plain)
    closing = re.match(rf"\s*({TAG})\s*(?:{TAG})", after)  # The second tag ends the turn.
    if not (opening and closing) or (markers and opening[1] == markers.close):
        return "", ""
    names = [re.sub(r"(?i)start|begin|end|\W|_", "", tag[1]) for tag in (opening, closing)]
    return (opening[1], closing[1]) if names[0] and names[0] == names[1] else ("", "")
