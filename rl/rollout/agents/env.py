"""The base of environments in which the policy acts through tools."""

import dataclasses
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from random import Random
from typing import Any

from pydantic import PositiveInt

from rl.core.api import Env, Policy
from rl.core.plugins import Command, Function, load_function
from rl.core.types import Message, Task, derive_seed
from rl.rollout.agents.conversation import Conversation, Limits
from rl.rollout.agents.mcp import require_installed, server_tools
from rl.rollout.agents.sqlite import connections_for_any_thread
from rl.rollout.agents.subagents import Team
from rl.rollout.agents.tools import Chunk, Tool, persist
from rl.rollout.frozen import frozen_model

_ASSISTANT = "Do the task with your tools, and then report the result briefly."


@dataclass
class Scene:
    """One episode, as `setup` arranges it and afterwards finds it."""

    task: Task
    messages: list[Message]
    random: Random
    """Seeded by the task, so a group's episodes begin alike."""
    tools: list[Tool | Callable[..., Any]] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    over: bool = False
    """A tool sets this to end the episode."""
    answer: str = ""
    """Afterwards: the reply that called no tool, if there was one."""
    chunks: list[Chunk] = field(default_factory=list)
    """Afterwards: the passages that were still in the context."""
    needed_results: set[str] = field(default_factory=set)
    """Tool results that the task cannot be done without. If there are any, only finding them counts for a sub-agent."""


@dataclass(kw_only=True)
class AgentEnv(Limits, Env):
    """Define `tasks`, and `setup` if an episode has state. Extend it as a dataclass to add options."""

    tools: list[Function] = field(default_factory=list)
    mcp: list[Command] = field(default_factory=list)
    mcp_headers: dict[str, str] = field(default_factory=dict, repr=False)
    subagent: str | None = None
    max_subagents: PositiveInt = 16
    subagent_turns: PositiveInt = 6
    only_delegates: bool = False

    def __post_init__(self) -> None:
        """So that a mistake is found before a run starts."""
        for name in self.tools:
            Tool.of(load_function(name))
        if self.mcp:
            require_installed()
        if self.subagent:
            frozen_model(self.subagent)

    def setup(self, scene: Scene) -> AbstractAsyncContextManager[None]:
        """Adds tools and state, yields for the episode, and records the outcome in `scene.info`."""
        return _nothing()

    async def run(self, task: Task, policy: Policy) -> dict[str, Any]:
        scene, cleanup = await persist(lambda: self._arrange(task), self.retries)
        async with cleanup:
            tools = list(map(Tool.of, scene.tools))
            own = [] if self.subagent and self.only_delegates else tools
            conversation = Conversation(policy, scene.messages, own, self, lambda: scene.over)
            team = Team(conversation, lambda text: self._assistant(scene, tools, text), self.max_subagents)
            if self.subagent:
                conversation.offer(Tool.of(team.delegate), has_own_limits=True)
            await conversation.run()
            scene.answer, scene.chunks = conversation.answer, conversation.chunks
        info = {"completion": scene.answer, "ended": conversation.ended, **conversation.counts}
        if self.subagent:
            info |= team.measures(scene.needed_results) | {"delegations": team.delegations()}
        return info | scene.info

    async def _arrange(self, task: Task) -> tuple[Scene, AsyncExitStack]:
        messages = [dict(message) for message in task.messages]
        scene = Scene(task, messages, Random(derive_seed(task.id)), list(map(load_function, self.tools)))
        async with AsyncExitStack() as cleanup:
            for server in self.mcp:
                scene.tools += await cleanup.enter_async_context(server_tools(server, self.mcp_headers))
            with connections_for_any_thread():
                await cleanup.enter_async_context(self.setup(scene))
            return scene, cleanup.pop_all()

    def _assistant(self, scene: Scene, tools: list[Tool], task: str) -> Conversation:
        """Its calls are not the policy's, so none of its tokens is trained."""
        limits = Limits(**{option.name: getattr(self, option.name) for option in dataclasses.fields(Limits)})
        limits.max_turns = self.subagent_turns
        messages = [{"role": "system", "content": _ASSISTANT}, {"role": "user", "content": task}]
        return Conversation(frozen_model(self.subagent or ""), messages, tools, limits, lambda: scene.over)


@asynccontextmanager
async def _nothing() -> AsyncIterator[None]:
    yield
