"""A reply that is still being sampled, and how much of it can be shown already."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from rl.core.tool_calls import Schema
from rl.models.parsing.channels import segments_of
from rl.models.rendering import Renderer

# Part of a character, or of what may become a marker of reasoning or of a call.
_UNFINISHED = re.compile(r"(?:\ufffd+|<[^<>\n]{0,40}|\[[^\[\]\s]{0,40}|\u25c1[^\u25b7\s]{0,40})\Z")
_LONGEST_UNFINISHED = 64


class Settled(NamedTuple):
    """The starts of a reply's parts, which further tokens are not expected to change."""

    reasoning: str = ""
    content: str = ""


@dataclass
class Draft:
    """`ids` are those so far."""

    renderer: Renderer
    context: str
    context_tokens: int
    tools: list[Schema] | None
    stop: tuple[str, ...]
    ids: list[int] = field(default_factory=list)

    def settled(self) -> Settled:
        text = self._without_unfinished(self.renderer.reply_text(self.ids, self.stop))
        if self._awaits_header(text):
            return Settled()
        parsed = self.renderer.round_trip.parser(text, self.context, self.tools)
        # A call is sent once it is whole, and until then the parser leaves its text in the content.
        content = "" if parsed.calls else self._before_possible_call(parsed.content)
        # White space at the end is dropped if a call follows.
        return Settled(parsed.reasoning.rstrip(), content.rstrip())

    @property
    def stop_string(self) -> str | None:
        """The one that ended it, if any did."""
        text = self.renderer.reply_text(self.ids) if self.stop else ""
        return min((string for string in self.stop if string in text), key=text.index, default=None)

    def _without_unfinished(self, text: str) -> str:
        unfinished = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_UNFINISHED))
        held = len(unfinished[0]) if unfinished else 0
        dialect = self.renderer.template.dialect
        markers = dialect.inline_markers
        # Some markers are several tags long, or words.
        for marker in (*self.stop, markers.open, markers.close, *dialect.answer_tags):
            held = max([held, *(size for size in range(1, len(marker)) if text.endswith(marker[:size]))])
        return text[: len(text) - held]

    def _awaits_header(self, text: str) -> bool:
        return self.renderer.writes_segments and segments_of(text) is None

    def _before_possible_call(self, content: str) -> str:
        if not self.tools:
            return content
        if content.lstrip().startswith(("{", "[")):  # It is a call without a marker, if all of it turns out to be one.
            return ""
        if self.renderer.round_trip.name != "builtin":  # Such formats can begin a call with any word.
            return content.rpartition("\n")[0]
        return content
