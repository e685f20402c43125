"""What a sandbox plugin implements, and what graders and environments use it through."""

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, fields
from typing import Any

from rl.core.errors import InfrastructureError, UserError
from rl.core.plugins import Plugin
from rl.sandbox.process import Handle, Process
from rl.sandbox.slots import slot

Launch = Callable[[list[str]], Handle]


class Workspace:
    """One isolated place. Its commands share a working folder, which lasts until it is closed."""

    def __init__(self, launch: Launch, output_mb: float, cleanup: ExitStack) -> None:
        self._launch, self._output_mb, self._cleanup = launch, output_mb, cleanup

    def start(self, command: Sequence[str], *, timeout_s: float) -> Process:
        """Starts a command to exchange lines with."""
        try:
            process = Process(self._launch(list(command)), timeout_s, self._output_mb)
        except OSError as error:
            raise InfrastructureError(f"The sandbox could not start {command[0]}: {error}") from error
        self._cleanup.callback(process.close)
        return process

    def run(
        self, command: Sequence[str], *, timeout_s: float, stdin: bytes = b""
    ) -> subprocess.CompletedProcess[bytes]:
        """Runs a command to its end. Raises `LimitExceeded` if it takes too long or prints too much."""
        process = self.start(command, timeout_s=timeout_s)
        process.write(stdin)
        return subprocess.CompletedProcess(list(command), *process.finish())


@dataclass(kw_only=True)
class Sandbox:
    """Runs what the policy wrote. A plugin is a dataclass that extends this and defines `isolate`.

    The plugin enforces the limits on memory, processes and disk. This class enforces the others.
    """

    memory_mb: int = 1024
    processes: int = 64
    disk_mb: int = 64
    output_mb: float = 16
    concurrency: int = os.cpu_count() or 1
    queue_timeout_s: float = 300

    def __post_init__(self) -> None:
        for option in fields(Sandbox):
            if not (value := getattr(self, option.name)) > 0:
                raise UserError(f"{option.name} is {value}, but it must be above 0.")

    def isolate(self, image: str | None) -> AbstractContextManager[Launch]:
        """Makes an empty workspace, and destroys it with all its processes on exit.

        It gives a function that starts a command there, and returns a `subprocess.Popen` with three pipes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define isolate(self, image)")

    @contextmanager
    def open(self, image: str | None = None, *, count: int = 1) -> Iterator[list[Workspace]]:
        """Waits for a turn, then gives `count` workspaces that cannot see each other.

        They share the turn, because callers that each held one and waited for another could deadlock.
        """
        with slot(type(self).__name__, self.concurrency, self.queue_timeout_s), ExitStack() as cleanup:
            try:
                launchers = [cleanup.enter_context(self.isolate(image)) for _ in range(count)]
            except (OSError, subprocess.SubprocessError) as error:
                raise InfrastructureError(f"The sandbox did not start: {error}") from error
            yield [Workspace(launch, self.output_mb, cleanup) for launch in launchers]

    @staticmethod
    def load(choice: str | Mapping[str, Any]) -> "Sandbox":
        """The sandbox that a recipe chose: a name, or a mapping with `use` and options."""
        options = {"use": choice} if isinstance(choice, str) else dict(choice)
        plugin = Plugin("sandbox", str(options.pop("use", "bubblewrap")), options, key="sandbox")
        if not (isinstance(target := plugin.load(), type) and issubclass(target, Sandbox)):
            raise UserError(f"sandbox.use: {plugin.use} is not a sandbox.\nMake it a class that extends rl.Sandbox.")
        sandbox: Sandbox = plugin.build()
        return sandbox
