"""Building the verifiers Env that plays a taskset, so that nothing in it needs a remote runtime or a download."""

import hashlib
import sys
from types import ModuleType
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.retries import RetryConfig
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.utils import loaders

import rl

from .taskset_chat import Chat
from .taskset_loading import exported, find_taskset, lacks_endpoint, taskset_config, validated
from .taskset_runtimes import SandboxConfig, file_modules

_MAX_TURNS = 200  # The library has no limit by default.


def build_env(name: str, options: dict[str, Any], settings: dict[str, Any], sandbox: SandboxConfig) -> Any:
    """`options` are the taskset's config, and `settings` the Env's."""
    taskset, module = find_taskset(name)
    config = taskset_config(taskset, name, options)
    for toolset in (*taskset.toolsets(config), *taskset.task_type().toolsets(config.task)):
        _require_on_host(name, toolset)
    if ":" in name:
        file_modules[module.__name__] = str(module.__file__)
        parts = [taskset, *exported(module, vf.Env), *exported(module, vf.Harness)]
        config = config.model_copy(update={"id": _plugin_id(*parts)})

    try:
        env_class = loaders.environment_class(config.id, settings.get("id", ""))
        env_config = validated(loaders.env_config_type(config.id, settings.get("id", "")), settings)
        own_harness = loaders.default_harness_id(config.id) == config.id
        agents = {
            role: _local_agent(role, agent, config.id if own_harness else "null", sandbox)
            for role, agent in agent_config_fields(env_config).items()
        }
        if lacks_endpoint(env_config):
            raise rl.UserError(f"{name}: a client or judge has no endpoint.\nGive it a base_url, under envs.*.play.")
        return env_class(env_config.model_copy(update={"taskset": config, **agents}))
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise rl.UserError(f"{name} cannot be played: {error}\nCorrect envs.*.play, or the taskset.") from error


def _plugin_id(*classes: type) -> str:
    """The library finds classes only by the name of a module that exports them, so this makes one."""
    identities = repr([id(found) for found in classes]).encode()
    module = ModuleType(f"inflight_{hashlib.sha256(identities).hexdigest()[:12]}")
    vars(module).update({found.__name__: found for found in classes}, __all__=[found.__name__ for found in classes])
    sys.modules.setdefault(module.__name__, module)
    return module.__name__


def _require_on_host(name: str, toolset: Any) -> None:
    config = toolset.config
    if not config.url and (getattr(config, "colocated", False) or config.runtime.type != "subprocess"):
        raise rl.UserError(
            f"{name} needs {type(toolset).__name__} installed in a container, which this environment does not do.\n"
            "In that toolset's config, set colocated to false and runtime.type to subprocess, or give it a url."
        )


def _local_agent(role: str, agent: Any, default_harness: str, sandbox: SandboxConfig) -> Any:
    harness = agent.harness or loaders.harness_config_type(default_harness)(id=default_harness)
    harness_class = loaders.harness_class(harness.id)
    if harness_class.launch is NullHarness.launch:
        harness = harness.model_copy(update={"id": _plugin_id(Chat)})
    elif harness_class.NEEDS_CONTAINER and harness_class.__module__.startswith("verifiers."):
        raise rl.UserError(
            f"envs.*.play.{role}.harness: {harness.id} downloads its program into a container.\n"
            "Use null, bash or the taskset's own. To train that program, use the environment harness or harbor."
        )
    # The library's default is its hosted service, which merging overrides also writes out. Like subprocess, it is
    # what a taskset names when it asks for nothing in particular.
    if agent.runtime not in (vf.PrimeConfig(), vf.SubprocessConfig()):
        raise rl.UserError(
            f"envs.*.play.{role}.runtime asks for {agent.runtime.type}, but harnesses run in Inflight's sandbox.\n"
            "Set it to {type: subprocess}, and choose the sandbox with envs.*.play.sandbox."
        )
    # A retry would leave the calls of a failed attempt in the episode, to be trained on another attempt's reward.
    changes = {"harness": harness, "runtime": sandbox, "retries": RetryConfig()}
    return agent.model_copy(update=changes | {"max_turns": agent.max_turns or _MAX_TURNS})
