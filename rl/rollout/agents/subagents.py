"""Sub-agents that an orchestrator starts through a tool, and the measures of how well it divided the work."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rl.rollout.agents.conversation import Conversation


class Team:
    """The sub-agents of one episode, and what is measured about them."""

    def __init__(self, leader: Conversation, recruit: Callable[[str], Conversation], size: int) -> None:
        self._leader, self._recruit, self._size = leader, recruit, size
        self._by_turn: dict[int, list[Conversation]] = defaultdict(list)

    async def delegate(self, task: str) -> str:
        """Has an assistant with tools do a task, and gives its report. Calls in one turn run at the same time."""
        if sum(map(len, self._by_turn.values())) >= self._size:
            raise ValueError(f"all {self._size} assistants have been used.")
        self._by_turn[self._leader.counts["turns"]].append(member := self._recruit(task))
        await member.run()
        if member.ended != "answer":
            raise ValueError(f"the assistant ended without a report (cause: {member.ended}).")
        return member.answer

    def measures(self) -> dict[str, Any]:
        """A subtask counts only if it ended in a report and did work that nobody had done, so idle ones never pay."""
        done, finished, parallel = set(self._leader.worked), 0, 0
        for members in self._by_turn.values():
            useful = 0
            for member in members:
                useful += member.ended == "answer" and not member.worked <= done
                done |= member.worked
            finished, parallel = finished + useful, parallel + useful * (useful > 1)
        steps = [[_steps(member) for member in members] for members in self._by_turn.values()]
        started, own = sum(map(len, steps)), _steps(self._leader)
        return {
            "subagents": started,
            "finished": finished / max(1, started),
            "parallelism": parallel / max(1, started),
            "total_steps": own + sum(map(sum, steps)),
            "critical_path": own + sum(map(max, steps)),
        }


def _steps(conversation: Conversation) -> int:
    return conversation.counts["turns"] + conversation.counts["summaries"]
