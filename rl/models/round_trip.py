"""Proving that what a chat template writes can be read back, and choosing the parser that does so."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rl.core.errors import describe
from rl.core.tool_calls import ParsedReply, Schema, ToolCall
from rl.core.types import Message
from rl.models.chat import samples
from rl.models.chat.dialect import Dialect
from rl.models.chat.messages import calls_of
from rl.models.chat.replies import Exchange
from rl.models.chat.samples import ANSWER, REASONING, USER, reply

Parser = Callable[[str, str, list[Schema] | None], ParsedReply]
"""Takes a reply's text, the text of its context and the tools offered."""
Sample = Callable[[list[Message], list[Schema] | None], Iterator[Exchange]]
"""Gives each reply of a conversation as a rollout would get it from the engine."""

_CALLS = [
    ToolCall("get_weather", {"city": "New York", "days": 3}, "a1b2c3d4e"),
    ToolCall("convert", {"code": "007", "exact": True}, "f5g6h7i8j"),
]
# Not every template can write these unambiguously, so they only decide between parsers.
_AWKWARD_CALLS = [
    ToolCall(
        "edit-file", {"text": '    if a < b:\n        say("it\'s")\n', "lines": [1, 2], "to": {"x": None}}, "k1l2m3n4o"
    )
]


@dataclass(frozen=True)
class RoundTrip:
    """The best parser, and how it failed, if it did."""

    name: str
    parser: Parser
    answer_fault: str | None = None
    """For a reply without calls, with reasoning if the model reasons."""
    call_fault: str | None = None


class _Case(NamedTuple):
    """A reply as text, and the message that it stands for."""

    exchange: Exchange
    message: Message
    tools: list[Schema] | None


def choose_parser(parsers: dict[str, Parser], sample: Sample, dialect: Dialect) -> RoundTrip:
    """The first of those that read the most."""
    reasoning = REASONING if dialect.markers or dialect.reasoning_field else ""
    answers = _cases(sample, [reply(ANSWER, reasoning), reply(ANSWER)])
    calls = _cases(sample, _with_results(_CALLS, reasoning, dialect.parallel_calls))
    awkward = _cases(sample, _with_results(_AWKWARD_CALLS, "", True))

    def faults(name: str) -> list[str | None]:
        return [_fault(parsers[name], cases) for cases in (answers, calls, awkward)]

    best = min(parsers, key=lambda name: [fault is not None for fault in faults(name)])
    return RoundTrip(best, parsers[best], *faults(best)[:2])


def _with_results(calls: list[ToolCall], reasoning: str, parallel: bool) -> list[Message]:
    turns = [calls] if parallel else [[call] for call in calls]
    return [message for turn in turns for message in (reply("", reasoning, turn), *samples.results(turn))]


def _cases(sample: Sample, messages: list[Message]) -> list[_Case] | str:
    """Or why the template cannot write them."""
    tools = samples.schemas([call for message in messages for call in calls_of(message)]) or None
    replies = [message for message in messages if message["role"] == "assistant"]
    conversations = [messages] if tools else [[message] for message in messages]
    try:
        exchanges = [exchange for turns in conversations for exchange in sample([USER, *turns], tools)]
    except Exception as error:  # A template is a program, and can raise anything.
        return f"the template cannot write it: {describe(error).splitlines()[0]}"
    return [_Case(exchange, message, tools) for exchange, message in zip(exchanges, replies, strict=True)]


def _fault(parser: Parser, cases: list[_Case] | str) -> str | None:
    if isinstance(cases, str):
        return cases
    for (context, text), message, tools in cases:
        parsed = parser(text, context, tools)
        errors = [call.error for call in parsed.calls if call.error]
        if errors:
            return f"reading {text!r} fails: {errors[0]}"
        comparisons = {
            "reasoning": (parsed.reasoning, message["reasoning_content"]),
            "calls": (
                [(c.name, c.arguments) for c in parsed.calls],
                [(c.name, c.arguments) for c in calls_of(message)],
            ),
            "answer": (parsed.content.strip(), message["content"]),
        }
        for part, (read, written) in comparisons.items():
            if read != written:
                return f"{text!r} is read with the {part} {read!r}, instead of {written!r}"
    return None
