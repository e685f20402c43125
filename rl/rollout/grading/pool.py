"""A pool of grader processes, each replaced when it dies or passes a deadline."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl.core.errors import RunError, UserError
from rl.core.plugins import Plugin
from rl.core.secrets import hidden
from rl.core.types import Episode
from rl.rollout.grading.child import HEADER, frame
from rl.rollout.grading.verdict import Fault, Verdict

_START_TIMEOUT_S = 600
_DIED = "its process died or hung while it imported the graders"


class _Child:
    """Built on pipes rather than asyncio's subprocesses, whose watchers do not work in Ray's threads."""

    def __init__(self, log: Path | None) -> None:
        with log.open("ab") if log else open(os.dup(2), "ab") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rl.rollout.grading.child"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # Out of reach of Ctrl-C, and killable with its own children.
            )
        self._reader = asyncio.StreamReader()

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        protocol = asyncio.StreamReaderProtocol(self._reader)
        self._answers, _ = await loop.connect_read_pipe(lambda: protocol, self.process.stdout)
        self._requests, _ = await loop.connect_write_pipe(asyncio.Protocol, self.process.stdin)

    async def ask(self, message: object) -> Any:
        self._requests.write(frame(message))
        (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        return pickle.loads(await self._reader.readexactly(size))

    def kill(self) -> int:
        with suppress(ProcessLookupError):  # It has already ended.
            os.killpg(self.process.pid, signal.SIGKILL)
        self._answers.close()
        self._requests.close()
        return self.process.wait(timeout=30)


class ProcessPool:
    def __init__(self, plugins: dict[Any, Plugin], size: int, log: Path | None = None) -> None:
        self._plugins = plugins
        self._log = log
        self._slots = asyncio.Semaphore(size)
        self._idle: list[_Child] = []
        self.mean_s: dict[Hashable, float] = {}
        """How long each grader has lately taken for an episode."""

    async def call(self, key: Hashable, episodes: list[Episode], timeout_s: float) -> Verdict:
        """The clock starts once a process is ready, so queueing and start-up are never a timeout."""
        async with self._slots:
            child = await self._ready_child()
            try:
                async with asyncio.timeout(timeout_s):
                    verdict, seconds = await child.ask((key, episodes))
            except TimeoutError:
                child.kill()
                return Fault.stall(timeout_s)
            except asyncio.IncompleteReadError:
                return Fault("crash", f"its process died with status {child.kill()}")
            except BaseException:
                child.kill()
                raise
            self._idle.append(child)
            self.mean_s[key] = 0.9 * self.mean_s.get(key, 0.01) + 0.1 * seconds / len(episodes)
            return verdict

    async def _ready_child(self) -> _Child:
        while self._idle:
            if (child := self._idle.pop()).process.poll() is None:
                return child
            child.kill()
        child = _Child(self._log)
        await child.connect()
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                error = await child.ask((sys.path, self._plugins, hidden()))
        except (TimeoutError, asyncio.IncompleteReadError):
            error = _DIED
        except BaseException:
            child.kill()
            raise
        if error:
            child.kill()
            raise (RunError if error == _DIED else UserError)(f"A grader did not start: {error}")
        return child

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()
