"""The loop of an agent: a reply, its tool calls, their results, and again, within limits."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rl.core.api import Policy, within_limit
from rl.core.errors import ContextOverflow, UserError
from rl.core.tool_calls import ToolCall
from rl.core.types import Message, Reply
from rl.rollout.agents.tools import Chunk, Tool, as_text, persist, use

_SUMMARISE = (
    "Your context is nearly full, and will be cleared. Write a summary of your work so far, with everything that "
    "you need to finish the task. Call no tool."
)
_RESUME = "Your summary of your work so far:\n{summary}\n\nGo on from there."
_CHARACTERS_PER_TOKEN = 3  # On the low side, so that a summary comes early rather than late.


@dataclass(kw_only=True)
class Limits:
    """The options that bound an agent's episode."""

    max_turns: PositiveInt = 10
    max_tokens: PositiveInt | None = None
    time_limit_s: PositiveFloat | None = None
    max_parallel: PositiveInt = 16
    tool_timeout_s: PositiveFloat = 60.0
    max_output_chars: Annotated[int, Field(ge=20)] = 4000
    retries: NonNegativeInt = 2
    summarise_at: PositiveInt | None = None
    prune: bool = False


class Conversation:
    """One agent's messages, tools and counts."""

    def __init__(
        self,
        policy: Policy,
        messages: list[Message],
        tools: Iterable[Tool],
        limits: Limits,
        is_over: Callable[[], bool],
    ) -> None:
        self.messages, self._opening = messages, list(messages)
        self.history = list(messages)
        """Every message as it first was, including those that were later pruned or cleared by a summary."""
        self.answer = ""
        self.ended = ""
        self.counts = Counter(dict.fromkeys(("turns", "tool_calls", "tool_errors", "summaries", "tokens"), 0))
        self.worked: set[tuple[str, str]] = set()
        """The tool and the result of each call that succeeded. Pruning the context is not work on the task."""
        self._policy, self._limits, self._is_over = policy, limits, is_over
        self._tools: dict[str, Tool] = {}
        self._unbounded: set[str] = set()
        self._retrieved: dict[int, list[Chunk]] = {}  # By the place of their message.
        for tool in (*tools, *([Tool.of(self.prune_chunks)] if limits.prune else [])):
            self.offer(tool)

    def offer(self, tool: Tool, has_own_limits: bool = False) -> None:
        if self._tools.setdefault(tool.name, tool) is not tool:
            raise UserError(f"Two tools are named {tool.name}.\nRename or remove one.")
        self._unbounded.update([tool.name] * has_own_limits)

    @property
    def chunks(self) -> list[Chunk]:
        """The passages that are in the context now."""
        return [chunk for chunks in self._retrieved.values() for chunk in chunks]

    @property
    def last_call(self) -> int:
        """The index of its latest reply among the episode's calls. The environment may have made others before."""
        calls = getattr(self._policy, "calls", None)
        return (len(calls) if calls else self.counts["turns"] + self.counts["summaries"]) - 1

    async def prune_chunks(self, ids: list[str]) -> str:
        """Removes passages that you no longer need from your context."""
        if unknown := sorted(set(ids) - {chunk.id for chunk in self.chunks}):
            raise ValueError(f"no such passage is in your context: {', '.join(unknown)}. Nothing was removed.")
        for at, chunks in self._retrieved.items():
            self._retrieved[at] = [chunk for chunk in chunks if chunk.id not in ids]
            self.messages[at] = self.messages[at] | {"content": _listed(self._retrieved[at]) or "(pruned)"}
        return f"Removed {len(set(ids))}."

    async def run(self) -> None:
        deadline = asyncio.timeout(self._limits.time_limit_s)
        try:
            async with deadline:
                self.ended = await self._turns()
        except ContextOverflow:
            self.ended = "context"
        except TimeoutError:
            if not deadline.expired():
                raise
            self.ended = "time"

    async def _turns(self) -> str:
        limits, size = self._limits, 0
        while self.counts["turns"] < limits.max_turns:
            if limits.summarise_at and size >= limits.summarise_at and self._tokens_left != 0:
                await self._summarise()
            if self._tokens_left == 0:
                return "tokens"
            reply = await self._say(self.messages)
            self.counts["turns"] += 1
            self._add(reply.message)
            if not (calls := reply.tool_calls):
                self.answer = "" if reply.truncated else reply.completion
                return "tokens" if reply.truncated else "answer"
            before = self._characters
            await self._observe(calls)
            if self._is_over():
                return "tool"
            size = reply.context_tokens + reply.sampled_tokens + (self._characters - before) // _CHARACTERS_PER_TOKEN
        return "turns"

    def _add(self, message: Message) -> None:
        self.messages.append(message)
        self.history.append(message)

    @property
    def _characters(self) -> int:
        return sum(len(str(message["content"])) for message in self.messages)

    @property
    def _tokens_left(self) -> int | None:
        return self._limits.max_tokens and max(0, self._limits.max_tokens - self.counts["tokens"])

    async def _say(self, messages: list[Message]) -> Reply:
        tools = [tool.schema for tool in self._tools.values()] or None
        limit = within_limit(self._policy, self._tokens_left)
        reply = await self._policy.chat(messages, tools=tools, max_new_tokens=limit)
        self.counts["tokens"] += reply.sampled_tokens
        return reply

    async def _summarise(self) -> None:
        """An ordinary call, so the summary is trained on the episode's reward."""
        messages = self.messages
        while True:
            try:
                reply = await self._say([*messages, {"role": "user", "content": _SUMMARISE}])
                break
            except ContextOverflow:  # The last results took more room than there is, so the longest is halved.
                at = max(
                    range(len(messages)), key=lambda at: (messages[at]["role"] == "tool") * len(messages[at]["content"])
                )
                if messages[at]["role"] != "tool" or (length := len(messages[at]["content"])) < 200:
                    raise
                messages[at] = messages[at] | {"content": as_text(messages[at]["content"], length // 2)}
        *earlier, asked = self._opening
        resume = _RESUME.format(summary=reply.completion.strip())
        joined = asked["role"] == "user" and isinstance(asked["content"], str)
        last = [asked | {"content": f"{asked['content']}\n\n{resume}"}] if joined else [asked, _user(resume)]
        self.messages[:], self._retrieved = [*earlier, *last], {}
        self.history += [_user(_SUMMARISE), reply.message, last[-1]]
        self.counts["summaries"] += 1

    async def _observe(self, calls: list[ToolCall]) -> None:
        whole = [call for call in calls if not call.error]
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._answer(call, place)) for place, call in enumerate(whole)]
        except BaseExceptionGroup as failures:
            raise failures.exceptions[0] from None
        for call, task in zip(whole, tasks, strict=True):
            worked, result = task.result()
            if worked and call.name != self.prune_chunks.__name__:
                self.worked.add((call.name, str(result)))
            if isinstance(result, list) and result and all(isinstance(item, Chunk) for item in result):
                chunks = [Chunk(c.id, as_text(c.text, self._limits.max_output_chars)) for c in result]
                self._retrieved[len(self.messages)], text = chunks, _listed(chunks)
            else:
                text = as_text(result, self._limits.max_output_chars)
            self._add({"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text})
            self.counts["tool_errors"] += not worked
        if faults := [f"Error: a tool call could not be read: {call.error}" for call in calls if call.error]:
            self._add(_user(as_text("\n".join(faults), self._limits.max_output_chars)))
        self.counts.update(tool_calls=len(calls), tool_errors=len(faults))

    async def _answer(self, call: ToolCall, place: int) -> tuple[bool, Any]:
        limits = self._limits
        if place >= limits.max_parallel:
            return False, f"Error: at most {limits.max_parallel} calls are run in a turn."
        if call.name not in self._tools:
            return False, f"Error: there is no tool named {call.name}. There are: {', '.join(self._tools)}."
        if call.name in self._unbounded:
            return await use(self._tools[call.name], call.arguments, None)
        return await persist(lambda: use(self._tools[call.name], call.arguments, limits.tool_timeout_s), limits.retries)


def _listed(chunks: list[Chunk]) -> str:
    return "\n\n".join(map(str, chunks))


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
