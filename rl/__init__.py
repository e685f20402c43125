"""Inflight: asynchronous RL post-training for language models.

The names in `__all__` are the whole public API. Every other module is internal.
"""

from rl import testing
from rl.agents.env import AgentEnv, Scene
from rl.agents.gateway import Gateway, gateway
from rl.agents.tools import Chunk, Tool
from rl.core.api import Env, Policy, Tokens, grader, loss
from rl.core.errors import ContextOverflow, InfrastructureError, Outage, UserError
from rl.core.plugins import Command, DataSource, Function, load_function
from rl.core.text import read_text
from rl.core.threads import call_function
from rl.core.tool_calls import ToolCall
from rl.core.types import Call, Episode, Message, Reply, Score, Span, Task
from rl.data.rows import read_rows
from rl.rollout.frozen import frozen_model
from rl.sandbox.process import LimitExceeded
from rl.sandbox.protocol import Sandbox
from rl.sandbox.session import Session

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
