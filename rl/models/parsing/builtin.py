"""The parser for replies that comes with Inflight."""

from dataclasses import dataclass

import xxhash

from rl.core.tool_calls import ParsedReply, Schema, ToolCall
from rl.models.parsing.arguments import Signatures
from rl.models.parsing.calls import KNOWN_FORMATS, CallFormat, find_calls
from rl.models.parsing.channels import Segment, calls_in, segments_of
from rl.models.parsing.reasoning import THINK_TAGS, Markers, split_reasoning


@dataclass(frozen=True)
class BuiltinParser:
    """Reads the formats of the common families. The defaults suit a reply whose model is not known."""

    markers: Markers | None = THINK_TAGS
    """None for a model that does not reason."""
    answer_tags: tuple[str, str] = ("", "")
    """What the model puts before and after an answer."""
    formats: tuple[CallFormat, ...] = KNOWN_FORMATS

    def __call__(self, text: str, context: str, tools: list[Schema] | None) -> ParsedReply:
        return self.read(text, (self.markers or THINK_TAGS).is_left_open(context), tools)

    def read(self, text: str, opened: bool, tools: list[Schema] | None) -> ParsedReply:
        segments = None if opened else segments_of(text)
        if segments is None:
            reasoning, rest = self._split(text, opened, tools)
            content, calls = find_calls(rest, Signatures(tools), self.formats) if tools else (rest, [])
            parsed = ParsedReply(reasoning, self._untagged(rest), self._untagged(content), calls)
        else:
            parsed = _joined(segments, tools)
        give_ids(parsed.calls, text)
        return parsed

    def _split(self, text: str, opened: bool, tools: list[Schema] | None) -> tuple[str, str]:
        """The reasoning and the rest. Markers that a call's arguments quote do not count."""
        markers = self.markers or THINK_TAGS
        is_reasoning = opened or text.lstrip().startswith(markers.open)
        first_close = text.find(markers.close) if is_reasoning else 0
        starts = (form.start.search(text, first_close) for form in self.formats) if tools and first_close >= 0 else ()
        at = min((start.start() for start in starts if start), default=len(text))
        if markers.close in text[at:] or markers.open in text[at:]:
            left, calls = find_calls(text[at:], Signatures(tools or []), self.formats)
            if markers.close not in left and markers.open not in left and not any(call.error for call in calls):
                reasoning, before_calls = split_reasoning(text[:at], opened, self.markers)
                return reasoning, before_calls + text[at:]
        return split_reasoning(text, opened, self.markers)

    def _untagged(self, answer: str) -> str:
        before, after = self.answer_tags
        if before and answer.lstrip().startswith(before):
            answer = answer.lstrip().removeprefix(before).lstrip()
        if after and answer.rstrip().endswith(after):
            answer = answer.rstrip().removesuffix(after).rstrip()
        return answer


def _joined(segments: list[Segment], tools: list[Schema] | None) -> ParsedReply:
    reasoning = [segment.body.strip() for segment in segments if segment.kind == "reasoning"]
    said = [segment for segment in segments if segment.kind != "reasoning"]
    content: list[str] = []
    calls: list[ToolCall] = []
    found: list[ToolCall]
    for segment in said:
        if not tools:
            left, found = segment.body, []
        elif segment.kind == "call":
            found = calls_in(segment, Signatures(tools))
            left = segment.body if found[0].error else ""
        else:  # As under `tools_as_text`.
            left, found = find_calls(segment.body, Signatures(tools), KNOWN_FORMATS[:1])
        content += [left] if left else []
        calls += found
    return ParsedReply("\n".join(reasoning), "\n".join(segment.body for segment in said), "\n".join(content), calls)


def give_ids(calls: list[ToolCall], text: str) -> None:
    """To those for which the model wrote none. Mistral's templates take only nine letters and digits."""
    for index, call in enumerate(calls):
        call.id = call.id or xxhash.xxh64_hexdigest(text.encode(errors="replace"), index)[:9]
