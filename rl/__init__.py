"""Inflight: asynchronous RL post-training for language models.

The names in `__all__` are the whole public API. Every other module is internal.
"""

from rl.core.api import Env, Policy, Tokens, grader, loss
from rl.core.errors import ContextOverflow, InfrastructureError, UserError
from rl.core.plugins import DataSource
from rl.core.types import Call, Episode, Message, Reply, Score, Span, Task
from rl.data.rows import read_rows

__all__ = [
    "Call",
    "ContextOverflow",
    "DataSource",
    "Env",
    "Episode",
    "InfrastructureError",
    "Message",
    "Policy",
    "Reply",
    "Score",
    "Span",
    "Task",
    "Tokens",
    "UserError",
    "grader",
    "loss",
    "read_rows",
]
