"""Leaving out the rows that a grader would refuse whatever the reply, for `skip_unusable`."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from rl.config.env import EnvConfig
from rl.core.concurrency import outside_event_loop
from rl.core.errors import UserError
from rl.core.types import Episode, Task
from rl.data.reading import Reading
from rl.rollout.grading.runner import GraderRunner
from rl.rollout.grading.verdict import Fault

_BATCH = 256


def gradable(tasks: Iterable[Task], name: str, config: EnvConfig, reading: Reading) -> Iterator[Task]:
    """Grades an empty reply to every task. It has no time budget, since every start must keep the same tasks."""
    runner, remaining = GraderRunner({name: config.graders}, 2, Path("/dev/null")), iter(tasks)
    loop = asyncio.new_event_loop()
    try:
        while batch := list(itertools.islice(remaining, _BATCH)):
            with outside_event_loop():
                faults = loop.run_until_complete(_refusals(runner, name, batch))
            for task, fault in zip(batch, faults, strict=True):
                if fault:
                    reading.skip(task.place, UserError(fault))
                else:
                    yield task
    finally:
        runner.close()
        loop.close()


async def _refusals(runner: GraderRunner, env: str, tasks: list[Task]) -> list[str | None]:
    episodes = [Episode.from_text(task, "") for task in tasks]
    faults: list[str | None] = [None] * len(tasks)
    for grader in runner.synchronous(env):
        for index, verdict in enumerate(await runner.call_each((env, grader), episodes)):
            if isinstance(verdict, Fault) and verdict.kind == "input":
                faults[index] = faults[index] or f"the grader {grader} cannot grade it: {verdict.error}"
    return faults
