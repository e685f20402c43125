"""How an error in a tool reaches the driver, although the episode goes on."""

from contextvars import ContextVar

from rl.core.errors import Crash

tool_crashes: ContextVar[dict[str, Crash] | None] = ContextVar("tool_crashes", default=None)
"""Those of the episode that is being played, by tool."""


def record_crash(tool: str, crash: Crash) -> None:
    crashes = tool_crashes.get()
    if crashes is not None:
        crashes.setdefault(tool, crash)
