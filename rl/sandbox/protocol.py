"""What a sandbox plugin implements, and what graders and environments use it through."""

import copy
import os
import subprocess
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, fields
from typing import Any

from rl.core.concurrency import own_thread, to_the_end
from rl.core.errors import InfrastructureError, UserError
from rl.core.plugins import Plugin
from rl.sandbox.process import Launch, Process, launched
from rl.sandbox.session import Session, allow_many_files
from rl.sandbox.slots import slot


class Workspace:
    """One isolated place. Its commands share a working folder, which lasts until it is closed."""

    def __init__(self, launch: Launch, output_mb: float, cleanup: ExitStack) -> None:
        self._launch, self._output_mb, self._cleanup = launch, output_mb, cleanup

    def start(self, command: Sequence[str], *, timeout_s: float) -> Process:
        """Starts a command to exchange lines with."""
        process = Process(launched(self._launch, command), timeout_s, self._output_mb)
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
    sessions: int = 1024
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

    def check_image(self, image: str) -> None:
        """Raises `UserError` if it is plain, without fetching or building anything, that this image cannot run."""

    def with_options(self, **options: Any) -> "Sandbox":
        """A copy with other options, such as one task's limits. Those that this sandbox lacks are left out."""
        changed = copy.copy(self)
        for option in fields(self):
            if option.name in options:
                setattr(changed, option.name, options[option.name])
        return changed

    @contextmanager
    def open(self, image: str | None = None, *, count: int = 1) -> Iterator[list[Workspace]]:
        """Waits for a turn, then gives `count` workspaces that cannot see each other.

        They share the turn, because callers that each held one and waited for another could deadlock.
        """
        with slot(type(self).__name__, self.concurrency, self.queue_timeout_s, "concurrency"), ExitStack() as cleanup:
            launchers = [self._enter(image, cleanup) for _ in range(count)]
            yield [Workspace(launch, self.output_mb, cleanup) for launch in launchers]

    @asynccontextmanager
    async def session(self, image: str | None = None) -> AsyncIterator[Session]:
        """A workspace for the length of an episode. These mostly wait, so they have a cap of their own."""
        allow_many_files()
        cleanup, gave_up = ExitStack(), threading.Event()

        def enter() -> Launch:
            name = f"{type(self).__name__}-session"
            cleanup.enter_context(slot(name, self.sessions, self.queue_timeout_s, "sessions", gave_up.is_set))
            return self._enter(image, cleanup)

        try:
            session = Session(await to_the_end(own_thread(enter), gave_up.set), self.output_mb, self.disk_mb)
            try:
                yield session
            finally:
                await session.close()
        finally:
            await to_the_end(own_thread(cleanup.close))

    def _enter(self, image: str | None, cleanup: ExitStack) -> Launch:
        try:
            return cleanup.enter_context(self.isolate(image))
        except (OSError, subprocess.SubprocessError) as error:
            raise InfrastructureError(f"The sandbox did not start: {error}") from error

    @staticmethod
    def load(choice: str | Mapping[str, Any]) -> "Sandbox":
        """The sandbox that a recipe chose: a name, or a mapping with `use` and options."""
        options = {"use": choice} if isinstance(choice, str) else dict(choice)
        plugin = Plugin("sandbox", str(options.pop("use", "bubblewrap")), options, key="sandbox")
        if not (isinstance(target := plugin.load(), type) and issubclass(target, Sandbox)):
            raise UserError(f"sandbox.use: {plugin.use} is not a sandbox.\nMake it a class that extends rl.Sandbox.")
        sandbox: Sandbox = plugin.build()
        return sandbox
