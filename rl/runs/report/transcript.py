"""An episode's calls as the turns that a reader follows. All that can be searched for is under the key `text`."""

import itertools
import json
import operator
from collections.abc import Iterator
from typing import Any

from rl.core.types import REASONING_FIELDS, Message
from rl.runs.report.index import content_text
from rl.runs.storage.records import reply_of

Record = dict[str, Any]


def turns_of(record: Record, prompt: list[Message]) -> list[Record]:
    """In the order of the calls. A harness may go back and forth between contexts, as for its own sub-agents."""
    turns: list[Record] = []
    contexts = _Contexts(prompt)
    delegations = delegations_of(record)
    for number, call in enumerate(record["calls"]):
        turns += contexts.lead_up_to(call)
        agents = [_subagent(delegation) for delegation in delegations if delegation["call"] == number]
        turns.append(_reply(call) | {"context": contexts.current, "agents": agents})
    return turns


def delegations_of(record: Record) -> list[Record]:
    """Those that an `AgentEnv` recorded. Another environment may use the key for anything."""
    found = record["info"].get("delegations")
    keys = {"call", "task", "messages", "ended"}
    is_ours = isinstance(found, list) and all(isinstance(item, dict) and keys <= item.keys() for item in found)
    return found if is_ours else []


class _Contexts:
    """The conversations of one episode so far."""

    def __init__(self, prompt: list[Message]) -> None:
        self.current = 0
        self._messages = [prompt]
        self._replies: dict[int, str] = {}

    def lead_up_to(self, call: Record) -> list[Record]:
        """The turns that show what this call was given and the reader has not yet seen."""
        messages, before = call["messages"], self.current
        shares = [_shared(known, messages) for known in self._messages]
        continued = [number for number, share in enumerate(shares) if share == len(self._messages[number])]
        # The same messages again are another try, and not the next turn.
        continued = [number for number in continued if shares[number] < len(messages) or number not in self._replies]
        if continued:
            self.current = max(continued, key=shares.__getitem__)
            self._messages[self.current] = messages
            new = messages[shares[self.current] :]
            if new and self._is_echo(new[0]):
                new = new[1:]
            notes = [f"Back in context {self.current + 1}"] if self.current != before else []
            turns = [*({"role": "note", "note": note} for note in notes), *map(message_turn, new)]
        else:
            self.current = len(self._messages)
            self._messages.append(messages)
            turns = self._beginning(messages, shares)
        self._replies[self.current] = call["text"]
        return [turn | {"context": self.current} for turn in turns]

    def _is_echo(self, message: Message) -> bool:
        """Whether it only passes this context's last reply back."""
        reply = self._replies.get(self.current)
        if reply is None or message.get("role") != "assistant":
            return False
        return content_text(message.get("content")).removeprefix("<think>").strip() in reply

    def _beginning(self, messages: list[Message], shares: list[int]) -> list[Record]:
        """What the call answers is shown, and the rest of its new context is folded away."""
        kept = max(shares)
        new = [message_turn(message) for message in messages[kept:]]
        replies = [place for place, turn in enumerate(new) if turn["role"] == "assistant"]
        folded = replies[-1] + 1 if replies else max(0, len(new) - 1)
        keeps = f", keeping {kept} of the messages of context {shares.index(kept) + 1}" if kept else ""
        note = f"Context {self.current + 1} begins{keeps}"
        return [{"role": "note", "note": note, "turns": new[:folded]}, *new[folded:]]


def _shared(ours: list[Message], theirs: list[Message]) -> int:
    """The length of their common beginning."""
    return sum(itertools.takewhile(bool, map(operator.eq, ours, theirs)))


def _reply(call: Record) -> Record:
    tool_calls = reply_of(call).tool_calls
    return {
        "role": "reply",
        "text": call["text"],
        "isTrained": call["train"],
        "finish": call["finish_reason"],
        "calls": [_tool_call(own.name, own.arguments) | {"error": own.error} for own in tool_calls],
    }


def message_turn(message: Message) -> Record:
    parts = [*(message.get(name) for name in REASONING_FIELDS), message.get("content")]
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return {
        "role": str(message.get("role")),
        "name": message.get("name"),
        "text": "\n".join(filter(None, map(content_text, parts))),
        "calls": [_tool_call(function.get("name"), function.get("arguments")) for function in functions],
    }


def _tool_call(name: str | None, arguments: Any) -> Record:
    return {
        "name": name,
        "text": arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
    }


def _subagent(delegation: Record) -> Record:
    turns = [message_turn(message) for message in delegation["messages"]]
    return {"text": delegation["task"], "ended": delegation["ended"], "turns": turns}


def texts_in(value: Any) -> Iterator[str]:
    """What a search looks through. `textsIn` in the page's source.js does the same for a file."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from [inner] if key == "text" and isinstance(inner, str) else texts_in(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from texts_in(inner)
