"""Deriving a format of tool calls from an example that the chat template wrote.

Nearly every format is a list of calls with fixed text between the names, keys and values. That text is cut out of
the example, and turned into patterns.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rl.core.tool_calls import ToolCall, as_arguments
from rl.models.parsing.arguments import Signatures
from rl.models.parsing.call_bodies import JSON, NAME
from rl.models.parsing.calls import CallFormat
from rl.models.parsing.reasoning import TAG

EXAMPLE = (
    ToolCall("firsttool", {"keyalpha": "valuealpha", "keybeta": "valuebeta"}, "idfirstid"),
    ToolCall("secondtool", {"keygamma": "valuegamma"}, "idsecondi"),
)
_PIECE = re.compile(rf"{TAG}|\w+|\s+|.", re.S)
_VARYING = {call.id: "\0id" for call in EXAMPLE} | {call.name: "\0name" for call in EXAMPLE}
_WILDCARDS = {"\0id": r"([\w.:-]+?)", "\0name": NAME, "\0number": r"\d+"}


def learn_format(text: str) -> CallFormat | None:
    """`text` is the template's reply for the calls of `EXAMPLE`, or for the first if it takes only one."""
    first, second = EXAMPLE
    head, named, rest = text.partition(first.name)
    own, has_second, _ = rest.partition(second.name)
    layout = re.fullmatch(r"(.*?)keyalpha(.*?)valuealpha(.*?)keybeta.*?valuebeta(.*)", own, re.S)
    if not named or not layout:
        return None

    before_key, before_value, between_pairs, between_calls = layout.groups()
    tail = text.rpartition("valuegamma")[2] if has_second else between_calls
    is_json = re.search(r'\{\s*"$', before_key) and re.fullmatch(r'"\s*:\s*"', before_value)
    if is_json:
        before_arguments, pair = before_key.rpartition("{")[0], None
        between_calls, tail = (part.partition("}")[2] for part in (between_calls, tail))
    else:
        after_value = _shared_start(between_pairs, tail)
        key_start = _shared_end(before_key, between_pairs)
        before_arguments = before_key.removesuffix(key_start)
        separator = between_pairs.removeprefix(after_value).removesuffix(key_start)
        between_calls, tail = (part.removeprefix(after_value) for part in (between_calls, tail))
        pair = _pair_pattern(separator, key_start, before_value, after_value)

    # Models often repeat the whole block for each call, where the template joins them, or the reverse.
    after_call = [_pattern(between_calls)] if has_second else []
    after_call += [_pattern(tail) + _pattern(head)] if (tail + head).strip() else []
    grammar = _Grammar(
        first=re.compile(_pattern(head)),
        header=re.compile(rf"({NAME}){_pattern(before_arguments)}"),
        pair=pair,
        another=re.compile(f"(?:{'|'.join(after_call) or '(?!)'})(?={NAME})"),
        last=re.compile(_pattern(tail)),
    )
    return CallFormat(_start_of(head, before_arguments), _end_of(tail), grammar.read)


@dataclass(frozen=True)
class _Grammar:
    """The patterns of a block of calls, in the order in which they come. Arguments are JSON if `pair` is None."""

    first: re.Pattern[str]
    header: re.Pattern[str]
    pair: re.Pattern[str] | None
    another: re.Pattern[str]
    last: re.Pattern[str]

    def read(self, body: str, tools: Signatures) -> Iterator[ToolCall]:
        lead = self.first.match(body)
        while lead and (header := self.header.match(body, lead.end())):
            name = header[1]
            arguments, end = self._arguments(body, header.end(), name, tools)
            written_ids = filter(None, [*lead.groups(), *header.groups()[1:]])
            yield ToolCall(name, arguments, next(written_ids, ""))
            if self.last.fullmatch(body, end) or end == len(body):
                return
            lead = self.another.match(body, end)
        raise ValueError("it does not follow the format of the model's chat template")

    def _arguments(self, body: str, at: int, name: str, tools: Signatures) -> tuple[dict[str, object], int]:
        if self.pair is None:
            value, end = JSON.raw_decode(body, at)
            return as_arguments(value), end
        arguments = {}
        while pair := self.pair.match(body, at):
            arguments[pair["key"]] = tools.typed(name, pair["key"], pair["value"])
            at = pair.end()
        return arguments, at


def _pair_pattern(separator: str, key_start: str, before_value: str, after_value: str) -> re.Pattern[str]:
    """White space around a value is matched exactly, so that its own is kept."""
    key = rf"(?:{_pattern(separator)})?{_pattern(key_start)}(?P<key>{NAME})"
    return re.compile(rf"{key}{re.escape(before_value)}(?P<value>.*?){re.escape(after_value)}", re.S)


def _start_of(head: str, before_arguments: str) -> re.Pattern[str]:
    """A block begins at its first tag. One without a tag must be sure that it is not looking at prose."""
    tag = re.match(TAG, head.lstrip())
    if tag:
        return re.compile(f"(?={re.escape(tag[0])})")
    if head.lstrip().startswith("<"):  # A tag that holds the name, as in <use tool="NAME">.
        return re.compile(f"(?={re.escape(head.strip())})")
    return re.compile(rf"(?m)^(?={_pattern(head)}{NAME}{_pattern(before_arguments)}\W)")


def _end_of(tail: str) -> re.Pattern[str]:
    """Without a closing tag, the block runs to the end of the reply."""
    tag = re.search(rf"({TAG})\s*$", tail)
    return re.compile(f"(?<={re.escape(tag[1])})" if tag else "(?!)")


def _pattern(text: str) -> str:
    """Matches `text` with any white space, and with any id, name or count in place of the example's."""
    marked = re.sub(r"\d+", "\0number", text)
    for sample, mark in _VARYING.items():
        marked = marked.replace(sample, mark)
    pieces = re.findall(rf"{'|'.join(_WILDCARDS)}|\s+|.", marked, re.S)
    patterns = [r"\s*" if piece.isspace() else _WILDCARDS.get(piece) or re.escape(piece) for piece in pieces]
    return rf"\s*{''.join(patterns)}\s*".replace(r"\s*\s*", r"\s*")


def _shared_start(one: str, other: str) -> str:
    """In whole tags and words."""
    return "".join(os.path.commonprefix([_PIECE.findall(one), _PIECE.findall(other)]))  # noqa: RUF071


def _shared_end(one: str, other: str) -> str:
    backwards = [_PIECE.findall(text)[::-1] for text in (one, other)]
    return "".join(reversed(os.path.commonprefix(backwards)))  # noqa: RUF071
