"""Splitting a reply at the markers around its reasoning."""

import functools
import re
from dataclasses import dataclass

from rl.core.types import END_THINK, THINK

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


@dataclass(frozen=True)
class Markers:
    """What a model writes before and after its reasoning, with the white space that its template puts there."""

    opening: str
    closing: str

    @functools.cached_property
    def open(self) -> str:
        return self.opening.strip()

    @functools.cached_property
    def close(self) -> str:
        return self.closing.strip()

    def around(self, reasoning: str) -> str:
        return self.opening + reasoning + self.closing

    def is_left_open(self, context: str) -> bool:
        return context.rstrip().endswith(self.open)

    @property
    def empty_block(self) -> str:
        """A pattern for what a template writes in place of reasoning. Some write only the closing tag."""
        # A closing that is more than one tag also begins the next message, so alone it does not mean this.
        optional = "?" if re.fullmatch(TAG, self.close) else ""
        return rf"(?:{re.escape(self.open)}\s*){optional}{re.escape(self.close)}\s*"


THINK_TAGS = Markers(THINK, END_THINK)
KNOWN_MARKERS = (
    THINK_TAGS,
    Markers("[THINK]", "[/THINK]"),
    Markers("<|channel>thought\n", "\n<channel|>"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    Markers("<|inner_prefix|>", "<|inner_suffix|>"),
    Markers("\u25c1think\u25b7", "\u25c1/think\u25b7"),
)


def split_reasoning(text: str, opened: bool, own: Markers | None) -> tuple[str, str]:
    """The reasoning and the rest. `opened` means that the prompt ended inside the reasoning.

    `own` are the markers that the model reasons in. Any others count only at the very start of a reply, since a
    prompt can ask any model to reason, but further on they are a quotation.
    """
    candidates = [own, *KNOWN_MARKERS] if own else KNOWN_MARKERS
    if opened:
        return _split_at(next((m for m in candidates if m.close in text), candidates[0]), text)
    start = text.lstrip()
    for markers in candidates:
        if start.startswith(markers.open):
            return _split_at(markers, text)
    return _split_at(own, text) if own and own.close in text else ("", text)


def _split_at(markers: Markers, text: str) -> tuple[str, str]:
    reasoning, closed, answer = text.rpartition(markers.close)
    if not closed or markers.open in answer:  # Reasoning that is never closed gives no answer.
        reasoning, answer = text, ""
    return reasoning.replace(markers.open, "", 1).strip(), answer.lstrip("\n")
