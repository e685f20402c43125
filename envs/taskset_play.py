"""Playing a task with verifiers' own Env, harness and tools. Their model calls reach the policy through the gateway."""

import asyncio
import functools
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.clients.eval import EvalClient
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.interception import InterceptionServer

import rl

from .taskset_chat import loopback_client
from .taskset_envs import build_env
from .taskset_rewards import outcome_of
from .taskset_runtimes import SandboxConfig, exempt_loopback_from_proxies

_MAX_CALLS = 100_000  # Each agent's max_turns comes first, and leaves the library a run to score.
# Never called: `_Server` gives each agent a client of its own.
_POLICY = vf.ModelContext("policy", vf.EvalClientConfig(base_url="unset:the-gateway", api_key_var="NO_API_KEY"))

# The library records errors as text, with the class of any cause after the name of the hook.
_NOT_THE_POLICYS = {
    *("ToolsetError", "SandboxError", "InterceptionError"),
    *("InfrastructureError", "Outage", "UserError", "ConnectionError", "ConnectionRefusedError"),
    # Of a judge's client. A bad request, in contrast, can follow from what a reply says.
    *("APIConnectionError", "APITimeoutError", "APIStatusError", "InternalServerError", "RateLimitError"),
    *("AuthenticationError", "PermissionDeniedError", "NotFoundError"),
}
_CAUSE = re.compile(r"(?![^:]* exited )[^:]*: (\w+): ")  # After "exited" comes output, which the policy may write.


class _Untrained:
    """The policy, in a role whose replies get no gradient."""

    def __init__(self, policy: rl.Policy) -> None:
        self._policy = policy
        self.chat = functools.partial(policy.chat, train=False)  # The gateway reads its signature, which this keeps.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)


class _GatewayClient(EvalClient):
    """The library's client reads its key from an environment variable, which a worker's episodes would share."""

    def __init__(self, gateway: rl.Gateway, http: Any) -> None:
        self.base_url, self.api_key, self.client = gateway.base_url, gateway.api_key, http
        self.headers: dict[str, str] = {}


class _Roles:
    """Who answers for each agent of one episode."""

    def __init__(self, policy: rl.Policy, trains: list[str] | None) -> None:
        self._policy, self._trains = policy, trains
        self.gateways: list[rl.Gateway] = []
        self.failure: Exception | None = None
        """What a gateway raised, such as a lost engine. The library would keep only its text."""

    def is_trained(self, agent: Any) -> bool:
        is_policy = agent.config.model == _POLICY.model and agent.config.client == _POLICY.client
        return is_policy and agent.trainable and (self._trains is None or agent.name in self._trains)

    def model_of(self, agent: Any) -> Any:
        if agent.config.model != _POLICY.model:
            return rl.frozen_model(agent.config.model)
        return self._policy if self.is_trained(agent) else _Untrained(self._policy)


_roles: ContextVar[_Roles] = ContextVar("roles")
_holders: set[asyncio.Task[None]] = set()  # A loop keeps its tasks only weakly, and these have servers to stop.


class _Server(InterceptionServer):
    """The library's proxy, which writes traces and runs hooks. All of a worker's episodes share it."""

    @asynccontextmanager
    async def acquire(self, session: Any) -> AsyncIterator[Any]:
        if session.ctx.client != _POLICY.client:  # An agent with an endpoint of its own.
            async with super().acquire(session) as slot:
                yield slot
            return
        roles = _roles.get()
        try:
            async with (
                rl.gateway(roles.model_of(session.trace.agent), _MAX_CALLS) as gateway,
                loopback_client() as http,
                super().acquire(session) as slot,
            ):
                roles.gateways.append(gateway)
                session.client = _GatewayClient(gateway, http)
                yield slot
        except Exception as error:
            roles.failure = error
            raise


class Player:
    """One taskset's Env. `settings` are the recipe's `play`: that Env's config, with `sandbox` and `trains`."""

    def __init__(self, name: str, options: dict[str, Any], settings: dict[str, Any]) -> None:
        settings = dict(settings)
        trains, sandbox = settings.pop("trains", None), settings.pop("sandbox", None)
        if sandbox:
            rl.Sandbox.load(sandbox)
        exempt_loopback_from_proxies()
        self._trains = [trains] if isinstance(trains, str) else trains
        self._env = build_env(name, options, settings, SandboxConfig(sandbox=sandbox or "bubblewrap"))
        self._holder: asyncio.Task[None] | None = None
        self._serving = asyncio.Event()

        agents = agent_config_fields(self._env.config)
        if unknown := [role for role in self._trains or () if role not in agents]:
            raise rl.UserError(
                f"envs.*.play.trains: there is no agent {unknown[0]}.\nChoose from: {', '.join(agents)}."
            )
        for agent in agents.values():
            if agent.model not in (None, _POLICY.model) and not agent.client:
                rl.frozen_model(agent.model)

    @property
    def has_own_env(self) -> bool:
        return type(self._env) is not vf.SingleAgentEnv

    async def play(self, task: Any, policy: rl.Policy) -> dict[str, Any]:
        await self._served()
        roles = _Roles(policy, self._trains)
        _roles.set(roles)
        episode = await self._env.run_episode(task, _POLICY)
        if roles.failure:
            raise roles.failure
        traces = [trace for trace in episode.traces if roles.is_trained(trace.agent)]
        if not self._env.complete(episode) or not all(trace.ok for trace in traces):
            raise _failure(episode, roles.gateways)
        self._require_one_reward(traces)
        if any(trace.is_timeout and not (trace.num_turns and all(trace.rewards.values())) for trace in traces):
            raise TimeoutError("one of the library's timeouts passed before the task was played and scored")
        return {
            "completion": traces[-1].last_reply,
            "ended": traces[-1].stop_condition,
            "turns": sum(trace.num_turns for trace in traces),
            "verifiers": outcome_of(traces),
        }

    def _require_one_reward(self, traces: list[Any]) -> None:
        names = sorted({trace.agent.name for trace in traces})
        if not names:
            raise rl.UserError("no agent that the policy plays and trains has run.\nCorrect envs.*.play.")
        if len(names) > 1 and self._trains is None:
            raise rl.UserError(
                f"the agents {' and '.join(names)} each have a reward, but an episode has only one.\n"
                "Name the one to train as envs.*.play.trains. If you list several, they share their mean reward."
            )

    async def _served(self) -> None:
        """Starts the shared servers, unless they run. An `rl.Env` is never closed, so they last as long as the loop."""
        if self._holder is None or self._holder.done():
            self._serving = asyncio.Event()
            self._holder = asyncio.create_task(self._hold(self._serving))
            _holders.add(self._holder)
            self._holder.add_done_callback(_holders.discard)
        holder, serving = self._holder, asyncio.create_task(self._serving.wait())
        try:
            await asyncio.wait([holder, serving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            serving.cancel()
        if holder.done():
            cause = holder.exception()
            raise rl.InfrastructureError(f"The taskset's servers did not start: {cause!r}") from cause

    async def _hold(self, serving: asyncio.Event) -> None:
        """In place of `Env.serving`, which takes no proxy but the library's."""
        env = self._env
        async with env.shared_tools() as tools:
            secrets = [server.state_secret for server in tools.values() if server.state_secret]
            async with _Server(state_service_secrets=secrets) as server:
                env._shared_tools, env._interception = tools, server
                try:
                    await env.start()
                    serving.set()
                    await asyncio.Future()
                finally:
                    await env.stop()


def _failure(episode: Any, gateways: list[rl.Gateway]) -> Exception:
    errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
    for error in errors:
        cause = _CAUSE.match(error.message)
        is_outage = error.type == "ProviderError" and error.status_code != 400
        if is_outage or error.type in _NOT_THE_POLICYS or (cause and cause[1] in _NOT_THE_POLICYS):
            return rl.InfrastructureError(f"{error.type}: {error.message}")
    text = f"{errors[0].type}: {errors[0].message}" if errors else "the Env counts this episode as incomplete"
    is_overflow = any(gateway.refused == "context" for gateway in gateways)
    return rl.ContextOverflow(text) if is_overflow else RuntimeError(text)
