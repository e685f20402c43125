"""Inflight: asynchronous RL post-training for language models.

The names in `__all__` are the whole public API. Every other module is internal.
"""

from rl import testing
from rl.core.api import Env, Policy, Tokens, grader, loss
from rl.core.errors import ContextOverflow, InfrastructureError, Outage, UserError
from rl.core.plugins import DataSource, Function, load_function
from rl.core.text import read_text
from rl.core.types import Call, Episode, Message, Reply, Score, Span, Task
from rl.data.rows import read_rows
from rl.rollout.frozen import frozen_model
from rl.sandbox.process import LimitExceeded
from rl.sandbox.protocol import Sandbox

__all__ = [
    "Call",
    "ContextOverflow",
    "DataSource",
    "Env",
    "Episode",
    "Function",
    "InfrastructureError",
    "LimitExceeded",
    "Message",
    "Outage",
    "Policy",
    "Reply",
    "Sandbox",
    "Score",
    "Span",
    "Task",
    "Tokens",
    "UserError",
    "frozen_model",
    "grader",
    "load_function",
    "loss",
    "read_rows",
    "read_text",
    "testing",
]
