"""Playing a group of episodes in an environment."""

import asyncio
import functools
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from rl.config.env import EnvConfig
from rl.core.api import Env, Policy
from rl.core.errors import INFRASTRUCTURE, ContextOverflow, Crash, EngineLost
from rl.core.objects import copy_by_pickle
from rl.core.secrets import scrub_data, sure_secrets
from rl.core.types import Call, Episode, Message, Reply, Rollout, Task, derive_seed
from rl.engine.protocol import Sampling
from rl.models.rendering import Rendered, Renderer
from rl.rollout.agents.crashes import tool_crashes
from rl.rollout.policy import Generate, RecordingPolicy

log = logging.getLogger(__name__)

_LONE_FAILURES = 32


@dataclass(frozen=True)
class GroupRequest:
    """Several episodes of one task."""

    env: str
    task: Task
    episodes: int
    sampling: Sampling
    seed: int


class Recording(Policy, Protocol):
    """A policy that keeps its calls."""

    @property
    def calls(self) -> list[Call]: ...


def recording(renderer: Renderer, max_seq_len: int, generate: Generate, request: GroupRequest) -> list[RecordingPolicy]:
    """A policy for each episode of the group."""
    contexts: dict[str, Rendered] = {}
    return [policy_for(renderer, max_seq_len, request, contexts, index, generate) for index in range(request.episodes)]


def policy_for(
    renderer: Renderer,
    max_seq_len: int,
    request: GroupRequest,
    contexts: dict[str, Rendered],
    episode: int,
    generate: Generate,
) -> RecordingPolicy:
    seed = derive_seed(request.seed, episode)
    return RecordingPolicy(renderer, generate, request.sampling, max_seq_len, seed, contexts)


class EnvRunner:
    """Holds one instance of each environment."""

    def __init__(self, envs: dict[str, EnvConfig]) -> None:
        self._configs = envs
        self._envs: dict[str, Env] = {name: config.plugin.build() for name, config in envs.items()}
        self._failing: Counter[str] = Counter()

    def asks_once(self, request: GroupRequest) -> bool:
        """Whether each episode is one call, made at once, so that a group's requests always travel together."""
        return self._envs[request.env].is_one_call(request.task)

    async def run_group(self, request: GroupRequest, policies: Iterable[Recording]) -> list[Rollout]:
        return await self.gather(request, (self.run_episode(request, policy) for policy in policies))

    async def run_episode(self, request: GroupRequest, policy: Recording) -> Rollout:
        return await play(self._envs[request.env], request.task, policy, self._configs[request.env].timeout_s)

    async def gather(self, request: GroupRequest, episodes: Iterable[Awaitable[Rollout]]) -> list[Rollout]:
        """Plays a group's episodes side by side."""
        rollouts = await asyncio.gather(*episodes)
        # Replies are to blame for an error only where others got through: the group's, or else recent ones.
        all_failed = all(rollout.error for rollout in rollouts)
        self._failing[request.env] = self._failing[request.env] + 1 if all_failed else 0
        if all_failed and (len(rollouts) > 1 or self._failing[request.env] > _LONE_FAILURES):
            for failed in rollouts:
                failed.infrastructure_failed = True
        return rollouts


class _WithoutSecrets:
    """Hides keys from the policy, as where a tool quotes one. Its context's tokens would otherwise store them."""

    def __init__(self, policy: Policy, secrets: list[str]) -> None:
        @functools.wraps(policy.chat)  # The gateway reads from the signature what a policy can do.
        async def chat(messages: list[Message], *, tools: list[dict[str, Any]] | None = None, **how: Any) -> Reply:
            return await policy.chat(scrub_data(messages, secrets), tools=scrub_data(tools, secrets), **how)

        self._policy, self.chat = policy, chat

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)


async def play(env: Env, task: Task, policy: Recording, timeout_s: float) -> Rollout:
    """One episode. Whatever goes wrong in the environment is recorded on the rollout."""
    rollout = Rollout(Episode(task))
    secrets = sure_secrets(unless_in=task)
    deadline = asyncio.timeout(timeout_s)
    tool_crashes.set(rollout.tool_crashes)
    try:
        async with deadline:
            # Episodes run side by side, and environments often append to the task's messages.
            info = await env.run(copy_by_pickle(task), _WithoutSecrets(policy, secrets) if secrets else policy)
        if info is not None and not isinstance(info, dict):
            raise TypeError(f"run() must return a dict or None, not {type(info).__name__}")
        rollout.episode.info = scrub_data(json.loads(json.dumps(info)), secrets) if info else {}
    except ContextOverflow:
        rollout.episode.out_of_context = True
    except EngineLost:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        # A cancellation that nobody asked of this episode comes from a task of the environment's own.
        own = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and own and own.cancelling():
            raise
        log.exception("%s: the environment failed", task.place)
        rollout.crash = Crash.of(error)
        if deadline.expired():  # Its traceback shows where the episode was waiting.
            rollout.crash = Crash(
                f"the episode passed its timeout_s of {timeout_s:g} s", "timeout", rollout.crash.traceback
            )
        rollout.error = rollout.crash.error
        rollout.infrastructure_failed = isinstance(error, INFRASTRUCTURE) or not policy.calls
    rollout.episode.calls = policy.calls
    return rollout
