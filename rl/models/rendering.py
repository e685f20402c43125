"""From messages to token ids, without ever encoding sampled tokens again."""

import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from rl.core.tool_calls import ToolCall
from rl.core.types import THINK, Message
from rl.models.files import ModelFiles
from rl.models.tool_messages import native, spelled_out

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rendered:
    """Text, with the exact ids that stand for it."""

    text: str
    ids: list[int]

    @property
    def opens_reasoning(self) -> bool:
        return self.text.rstrip().endswith(THINK)


class Renderer:
    """A model's tokenizer and chat template."""

    def __init__(self, model: ModelFiles, template_kwargs: dict[str, Any] | None = None) -> None:
        self.tokenizer = model.tokenizer()
        self.stop_ids = set(model.stop_ids(self.tokenizer))
        self._stop_texts = [self.decode([token]) for token in self.stop_ids]
        self._template_kwargs = template_kwargs or {}
        self.has_template = bool(self.tokenizer.chat_template)
        self._added = set(self.tokenizer.added_tokens_decoder)

    def text(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, open_reply: bool = True) -> str:
        """The context for the next reply. Without a chat template, it is the messages' text, a line each."""
        if tools or any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            messages, tools = (
                (list(map(native, messages)), tools) if self._knows_tools else (spelled_out(messages, tools), None)
            )
        return self._render(messages, tools, open_reply)

    def _render(self, messages: list[Message], tools: list[dict[str, Any]] | None, open_reply: bool) -> str:
        if not self.has_template:
            return "\n".join(message["content"] for message in messages)
        return self.tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=open_reply, tokenize=False, **self._template_kwargs
        )

    @functools.cached_property
    def _knows_tools(self) -> bool:
        """Templates drop what they do not know, without a word."""
        function = {"name": "offered_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"role": "assistant", "content": "", "tool_calls": [ToolCall("called_tool", id="123456789").to_json()]}
        messages = [{"role": "user", "content": "Hi"}, native(call)]
        try:
            text = self._render(messages, [{"type": "function", "function": function}], False)
        except (TemplateError, TypeError):
            log.info("The chat template cannot render a tool call, so tools are spelled out", exc_info=True)
            return False
        return "offered_tool" in text and "called_tool" in text

    def through_reply(self, text: str, start: int, is_closed: bool) -> str | None:
        """`text` to the end of its last reply, which begins at `start`. It keeps the EOS if `is_closed`."""
        at, token = max(((text.rfind(token, start), token) for token in self._stop_texts), default=(-1, ""))
        return None if at < 0 else text[:at] + token * is_closed

    def encode(self, text: str, earlier: Iterable[Rendered] = ()) -> Rendered:
        """Ids for `text`, beginning with those of the longest earlier exchange that it continues.

        A model can spell text with other tokens than the tokenizer would choose. Keeping its own lets
        the engine reuse its cache, and the learner compute a conversation once.
        """
        continued = [known for known in earlier if text.startswith(known.text)]
        if not continued:
            # A template writes BOS itself, so the tokenizer must not add a second one.
            return Rendered(text, self._ids(text)) if self.has_template else self.encode_plain(text)
        known = max(continued, key=lambda known: len(known.text))
        return Rendered(text, known.ids + self.continuation(known.ids[-1], text[len(known.text) :]))

    def encode_plain(self, text: str) -> Rendered:
        return Rendered(text, self._ids(text, special=True))

    def continuation(self, last: int, text: str) -> list[int]:
        """Ids for `text` where it follows the token `last`."""
        # Some tokenizers put a space before the start of a text, so it is encoded after something else.
        for lead in (self.decode([last]) if last in self._added else "", "\n"):
            before, ids = self._ids(lead), self._ids(lead + text)
            if lead and ids[: len(before)] == before:
                return ids[len(before) :]
        return self._ids(text)

    def _ids(self, text: str, special: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def reply_text(self, ids: list[int], stop: Iterable[str] = ()) -> str:
        """What was sampled, up to the token or string that stopped it."""
        text = self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)
        return text[: min((text.index(string) for string in stop if string in text), default=len(text))]
