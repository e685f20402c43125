"""Inflight: asynchronous RL post-training for language models.

The names in `__all__` are the whole public API. Every other module is internal.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl import testing
    from rl.algorithms.objective import Objective
    from rl.config.stage import StageConfig
    from rl.core.api import Curriculum, Env, Group, Policy, Tokens, advantage, grader, loss
    from rl.core.concurrency import call_function
    from rl.core.errors import (
        ContextOverflow,
        InfrastructureError,
        Outage,
        RunError,
        StopTraining,
        TransferFault,
        UserError,
    )
    from rl.core.plugins import Command, DataSource, Function, load_function
    from rl.core.sequences import Sequence
    from rl.core.text import read_text
    from rl.core.tool_calls import ToolCall
    from rl.core.typed import text_of
    from rl.core.types import Call, Episode, Message, Reply, Score, Span, Task
    from rl.data.columns import COLUMNS
    from rl.data.layouts import Layout
    from rl.data.row_env import RowEnv
    from rl.data.rows import read_rows
    from rl.methods.base import Method
    from rl.methods.common.encoder import RowEncoder
    from rl.methods.common.row_method import RowConfig, RowMethod
    from rl.rollout.agents.env import AgentEnv, Scene
    from rl.rollout.agents.tools import Chunk, Tool
    from rl.rollout.frozen import frozen_model
    from rl.rollout.gateway.session import Gateway, gateway
    from rl.runs.monitoring.callback import Callback
    from rl.runs.reading import Run, load_run
    from rl.sandbox.process import LimitExceeded
    from rl.sandbox.protocol import Sandbox
    from rl.sandbox.session import Session
    from rl.trainer.prepared import Example
    from rl.weights.transports.base import Transport
    from rl.workflows.checking import check
    from rl.workflows.evaluation import evaluate
    from rl.workflows.export import export
    from rl.workflows.sweep import sweep
    from rl.workflows.training import train

logging.getLogger(__name__).addHandler(logging.NullHandler())

# Each name is imported when it is first used, so that the learner also runs where only torch is installed.
_MODULES = {
    "rl.algorithms.objective": ("Objective",),
    "rl.config.stage": ("StageConfig",),
    "rl.core.api": ("Curriculum", "Env", "Group", "Policy", "Tokens", "advantage", "grader", "loss"),
    "rl.core.concurrency": ("call_function",),
    "rl.core.errors": (
        "ContextOverflow",
        "InfrastructureError",
        "Outage",
        "RunError",
        "StopTraining",
        "TransferFault",
        "UserError",
    ),
    "rl.core.plugins": ("Command", "DataSource", "Function", "load_function"),
    "rl.core.sequences": ("Sequence",),
    "rl.core.text": ("read_text",),
    "rl.core.tool_calls": ("ToolCall",),
    "rl.core.types": ("Call", "Episode", "Message", "Reply", "Score", "Span", "Task"),
    "rl.core.typed": ("text_of",),
    "rl.data.columns": ("COLUMNS",),
    "rl.data.layouts": ("Layout",),
    "rl.data.row_env": ("RowEnv",),
    "rl.data.rows": ("read_rows",),
    "rl.methods.base": ("Method",),
    "rl.methods.common.encoder": ("RowEncoder",),
    "rl.methods.common.row_method": ("RowConfig", "RowMethod"),
    "rl.rollout.agents.env": ("AgentEnv", "Scene"),
    "rl.rollout.agents.tools": ("Chunk", "Tool"),
    "rl.rollout.frozen": ("frozen_model",),
    "rl.rollout.gateway.session": ("Gateway", "gateway"),
    "rl.runs.monitoring.callback": ("Callback",),
    "rl.runs.reading": ("Run", "load_run"),
    "rl.sandbox.process": ("LimitExceeded",),
    "rl.sandbox.protocol": ("Sandbox",),
    "rl.sandbox.session": ("Session",),
    "rl.trainer.prepared": ("Example",),
    "rl.weights.transports.base": ("Transport",),
    "rl.workflows.checking": ("check",),
    "rl.workflows.evaluation": ("evaluate",),
    "rl.workflows.export": ("export",),
    "rl.workflows.sweep": ("sweep",),
    "rl.workflows.training": ("train",),
}

__all__ = [
    "COLUMNS",
    "AgentEnv",
    "Call",
    "Callback",
    "Chunk",
    "Command",
    "ContextOverflow",
    "Curriculum",
    "DataSource",
    "Env",
    "Episode",
    "Example",
    "Function",
    "Gateway",
    "Group",
    "InfrastructureError",
    "Layout",
    "LimitExceeded",
    "Message",
    "Method",
    "Objective",
    "Outage",
    "Policy",
    "Reply",
    "RowConfig",
    "RowEncoder",
    "RowEnv",
    "RowMethod",
    "Run",
    "RunError",
    "Sandbox",
    "Scene",
    "Score",
    "Sequence",
    "Session",
    "Span",
    "StageConfig",
    "StopTraining",
    "Task",
    "Tokens",
    "Tool",
    "ToolCall",
    "TransferFault",
    "Transport",
    "UserError",
    "advantage",
    "call_function",
    "check",
    "evaluate",
    "export",
    "frozen_model",
    "gateway",
    "grader",
    "load_function",
    "load_run",
    "loss",
    "read_rows",
    "read_text",
    "sweep",
    "testing",
    "text_of",
    "train",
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
