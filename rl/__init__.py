"""Inflight: asynchronous RL post-training for language models.

The names in `__all__` are the whole public API. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl import testing
    from rl.core.api import Env, Policy, Tokens, grader, loss
    from rl.core.concurrency import call_function
    from rl.core.errors import ContextOverflow, InfrastructureError, Outage, UserError
    from rl.core.plugins import Command, DataSource, Function, load_function
    from rl.core.text import read_text
    from rl.core.tool_calls import ToolCall
    from rl.core.types import Call, Episode, Message, Reply, Score, Span, Task
    from rl.data.rows import read_rows
    from rl.rollout.agents.env import AgentEnv, Scene
    from rl.rollout.agents.tools import Chunk, Tool
    from rl.rollout.frozen import frozen_model
    from rl.rollout.gateway.session import Gateway, gateway
    from rl.sandbox.process import LimitExceeded
    from rl.sandbox.protocol import Sandbox
    from rl.sandbox.session import Session

# Each name is imported when it is first used, so that the learner also runs where only torch is installed.
_MODULES = {
    "rl.rollout.agents.env": ("AgentEnv", "Scene"),
    "rl.rollout.gateway.session": ("Gateway", "gateway"),
    "rl.rollout.agents.tools": ("Chunk", "Tool"),
    "rl.core.api": ("Env", "Policy", "Tokens", "grader", "loss"),
    "rl.core.errors": ("ContextOverflow", "InfrastructureError", "Outage", "UserError"),
    "rl.core.plugins": ("Command", "DataSource", "Function", "load_function"),
    "rl.core.text": ("read_text",),
    "rl.core.concurrency": ("call_function",),
    "rl.core.tool_calls": ("ToolCall",),
    "rl.core.types": ("Call", "Episode", "Message", "Reply", "Score", "Span", "Task"),
    "rl.data.rows": ("read_rows",),
    "rl.rollout.frozen": ("frozen_model",),
    "rl.sandbox.process": ("LimitExceeded",),
    "rl.sandbox.protocol": ("Sandbox",),
    "rl.sandbox.session": ("Session",),
}

__all__ = [
    "AgentEnv",
    "Call",
    "Chunk",
    "Command",
    "ContextOverflow",
    "DataSource",
    "Env",
    "Episode",
    "Function",
    "Gateway",
    "InfrastructureError",
    "LimitExceeded",
    "Message",
    "Outage",
    "Policy",
    "Reply",
    "Sandbox",
    "Scene",
    "Score",
    "Session",
    "Span",
    "Task",
    "Tokens",
    "Tool",
    "ToolCall",
    "UserError",
    "call_function",
    "frozen_model",
    "gateway",
    "grader",
    "load_function",
    "loss",
    "read_rows",
    "read_text",
    "testing",
]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("rl.testing")
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(module), name)
            return globals()[name]
    raise AttributeError(f"module 'rl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
