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

import cloudpickle

from rl.core.errors import RunError, UserError, describe
from rl.core.plugins import Plugin
from rl.core.secrets import hidden
from rl.core.types import Episode
from rl.rollout.grading.child import HEADER, frame
from rl.rollout.grading.verdict import Fault, Verdict

_START_TIMEOUT_S = 600
_DIED = "its process died or hung while it imported the graders"


def _pickled(value: object, what: str) -> bytes:
    """What a script or a notebook defines travels by value, because the child never imports `__main__`."""
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        data = pickle.dumps(value)  # Enough for most episodes, and cloudpickle would slow a quick call by a tenth.
        if b"__main__" not in data:
            return data
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"{what} cannot be sent to a grader's process: {describe(error)}\n"
            "Create locks, connections and open files in the grader's __init__, not outside it."
        ) from error


class _Child:
    """Built on pipes rather than asyncio's subprocesses, whose watchers do not work in Ray's threads."""

    def __init__(self, log: Path | None) -> None:
        lifeline, held = os.pipe()
        self._lifeline = open(held, "wb")  # noqa: SIM115
        with open(lifeline, "rb"), log.open("ab") if log else open(os.dup(2), "ab") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rl.rollout.grading.child", str(lifeline)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                pass_fds=[lifeline],
                start_new_session=True,  # Out of reach of Ctrl-C, and killable with its own children.
            )
        self._reader = asyncio.StreamReader()

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        protocol = asyncio.StreamReaderProtocol(self._reader)
        self._answers, _ = await loop.connect_read_pipe(lambda: protocol, self.process.stdout)
        self._requests, _ = await loop.connect_write_pipe(asyncio.Protocol, self.process.stdin)

    async def ask(self, request: bytes) -> Any:
        self._requests.write(frame(request))
        (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        return pickle.loads(await self._reader.readexactly(size))

    def kill(self) -> int:
        with suppress(ProcessLookupError):  # It has already ended.
            os.killpg(self.process.pid, signal.SIGKILL)
        self._lifeline.close()
        self._answers.close()
        self._requests.close()
        return self.process.wait(timeout=30)


class ProcessPool:
    """Runs synchronous graders, each call under its own deadline.

    loky and pebble pass every call through threads and queues, which about doubles the time of a quick one.
    """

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
            request = _pickled((key, episodes), f"The episode for {episodes[0].task.place}")
            child = await self._ready_child()
            try:
                async with asyncio.timeout(timeout_s):
                    verdict, seconds = await child.ask(request)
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
        plugins = _pickled(self._plugins, "A grader or one of its options")
        child = _Child(self._log)
        await child.connect()
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                error = await child.ask(pickle.dumps((sys.path, plugins, hidden())))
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
