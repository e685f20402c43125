"""Showing the policy what a command in the sandbox did."""

import asyncio
import shlex
from collections.abc import Mapping, Sequence

import rl

SYSTEM = "Do the task with the shell. Each command starts in the task's folder. When it is done, say so."
_SNAPSHOT = """echo "Files:"; find . -mindepth 1 -maxdepth 3 | sort | head -50
echo "Programs:" $(for p in python3 gcc make git node awk sed grep; do command -v $p >/dev/null && echo $p; done)"""


class Shell:
    """An agent's commands in one session. `opening` is shell code that comes before each, and ends in a semicolon."""

    def __init__(self, session: rl.Session, timeout_s: float, opening: str) -> None:
        self._session, self._timeout_s, self._opening = session, timeout_s, opening
        self._turn = asyncio.Lock()
        self._closed = False
        self.failure: str | None = None
        """Why the sandbox stopped working, if it did."""

    async def run(self, command: str) -> str:
        async with self._turn:  # A turn's commands run in the order written.
            if self._closed:
                raise RuntimeError("the episode has ended, so its shell runs no more commands")
            script = ["bash", "-c", 'eval "$(cat)" 2>&1']
            try:
                return await observe(self._session, script, self._timeout_s, f"{self._opening} {command}")
            except rl.InfrastructureError as error:
                self.failure = self.failure or str(error)
                return "The sandbox has ended."

    async def answer(self, command: str) -> str:
        """As `run`, but a command that passes a limit also gives text, for a harness to show the policy."""
        try:
            return await self.run(command)
        except ValueError as error:
            return f"Error: {error}"

    def close(self) -> None:
        self._closed = True

    async def offer(self, scene: rl.Scene, snapshot: bool) -> None:
        """Makes it a tool. With `snapshot`, the task also lists the files and programs."""

        async def shell(command: str) -> str:
            """Runs a bash command, and gives its output."""
            output = await self.run(command)
            scene.over = scene.over or self.failure is not None
            return output

        if snapshot:
            scene.messages[-1]["content"] += f"\n\n{await shell(_SNAPSHOT)}"
        scene.tools.append(shell)


def exports(variables: Mapping[str, str]) -> str:
    """Shell code that sets them. Send it as input or a file, since other users can read a command line."""
    return "".join(f"export {name}={shlex.quote(value)};" for name, value in variables.items())


async def observe(session: rl.Session, command: Sequence[str], timeout_s: float, stdin: str = "") -> str:
    try:
        result = await session.run(command, timeout_s=timeout_s, stdin=stdin.encode())
    except rl.LimitExceeded as limit:
        raise ValueError(f"the command was stopped: {limit}.") from limit
    output = (result.stdout + result.stderr).decode(errors="replace").rstrip()
    return f"{output}\n(exit status {result.returncode})".lstrip() if result.returncode else output or "(no output)"
