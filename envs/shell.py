"""Showing the policy what a command in the sandbox did."""

from collections.abc import Sequence

import rl


async def observe(session: rl.Session, command: Sequence[str], timeout_s: float, stdin: str = "") -> str:
    try:
        result = await session.run(command, timeout_s=timeout_s, stdin=stdin.encode())
    except rl.LimitExceeded as limit:
        raise ValueError(f"the command was stopped: {limit}.") from limit
    output = (result.stdout + result.stderr).decode(errors="replace").rstrip()
    return f"{output}\n(exit status {result.returncode})".lstrip() if result.returncode else output or "(no output)"
