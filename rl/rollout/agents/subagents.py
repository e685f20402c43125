"""Sub-agents that an orchestrator starts through a tool, their transcripts, and how well it divided the work."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rl.rollout.agents.conversation import Conversation


class _Member(NamedTuple):
    """A sub-agent, and what it was asked."""

    task: str
    words: tuple[str, ...]
    """Those of its task, without case or punctuation."""
    call: int
    """Among the episode's calls, the reply that started it."""
    conversation: Conversation


class Team:
    """The sub-agents of one episode, and what is measured about them."""

    def __init__(self, leader: Conversation, recruit: Callable[[str], Conversation], size: int) -> None:
        self._leader, self._recruit, self._size = leader, recruit, size
        self._by_turn: dict[int, list[_Member]] = defaultdict(list)

    async def delegate(self, task: str) -> str:
        """Has an assistant with tools do a task, and gives its report. Calls in one turn run at the same time."""
        words = tuple(re.findall(r"[^\W_]+", task.casefold()))
        if not words:
            raise ValueError("the task is empty. Say what the assistant is to do.")
        if sum(map(len, self._by_turn.values())) >= self._size:
            raise ValueError(f"all {self._size} assistants have been used.")
        assistant = self._recruit(task)
        self._by_turn[self._leader.counts["turns"]].append(_Member(task, words, self._leader.last_call, assistant))
        try:
            await assistant.run()
        except asyncio.CancelledError:  # Only the leader's time limit cancels it and still leaves an episode.
            assistant.ended = "time"
            raise
        except Exception:
            assistant.ended = "error"
            raise
        if not assistant.answer.strip():
            raise ValueError(f"the assistant ended without a report (cause: {assistant.ended}).")
        return assistant.answer

    def delegations(self) -> list[dict[str, Any]]:
        """Each sub-agent's transcript, in starting order. This is a stored format."""
        return [
            {"call": call, "task": task, "messages": assistant.history, "ended": assistant.ended}
            for members in self._by_turn.values()
            for task, _, call, assistant in members
        ]

    def measures(self, needed: set[str]) -> dict[str, Any]:
        """`needed` are the tool results that the task calls for, where the environment knows them."""
        steps = [[_steps(member.conversation) for member in members] for members in self._by_turn.values()]
        started, own = sum(map(len, steps)), _steps(self._leader)
        turns = list(self._findings(needed))

        def share(findings: list[set[str]]) -> float:
            of_started = len(findings) / max(1, started)
            # Otherwise two small subtasks would earn as much as dividing the whole task.
            of_needed = len(set().union(*findings)) / len(needed) if needed else 1.0
            return min(of_started, of_needed)

        return {
            "subagents": started,
            "finished": share([found for turn in turns for found in turn]),
            "parallelism": share([found for turn in turns if len(turn) > 1 for found in turn]),
            "total_steps": own + sum(map(sum, steps)),
            "critical_path": own + sum(map(max, steps)),
        }

    def _findings(self, needed: set[str]) -> Iterator[list[set[str]]]:
        """For each turn, the new results of each sub-agent that reported on a task of its own and found any."""
        seen, finished_tasks = set(self._leader.worked), set()
        for members in self._by_turn.values():
            findings = []
            for _, words, _, assistant in members:
                new = {result for _, result in assistant.worked - seen if not needed or result in needed}
                seen |= assistant.worked
                # A tool whose result varies, such as a clock, makes even a repeated task look like new work.
                if new and assistant.answer.strip() and words not in finished_tasks:
                    findings.append(new)
                    finished_tasks.add(words)
            yield findings


def _steps(conversation: Conversation) -> int:
    return conversation.counts["turns"] + conversation.counts["summaries"]
