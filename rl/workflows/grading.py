"""`rl grade`: a grader on the rows of a file, without Ray."""

import asyncio
import itertools
import json
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

from rl.config.grader import GraderConfig
from rl.core.errors import UserError
from rl.core.types import Episode, Rollout, Score, Task
from rl.data.likeness import column_name
from rl.data.rows import read_rows
from rl.rollout.grading.runner import GraderRunner

_GROUP = 64
_GROUPS_AHEAD = 32
_PROMPT_COLUMNS = ("messages", "prompt", "question", "problem", "instruction")


async def grade_file(grader: GraderConfig, path: str, processes: int) -> AsyncIterator[Score]:
    """A score for each row, in order. Neighbours that differ only in `completion` are graded as one group."""
    grader.plugin.build()  # So that bad options are an error, and not a null on every line.
    for _ in _episodes(path):  # Likewise a bad row, before any output.
        pass
    grader_runner = GraderRunner({"rows": {"grader": grader}}, processes)
    pending: deque[asyncio.Task[list[dict[str, Score]]]] = deque()
    try:
        for _, same in itertools.groupby(_episodes(path), lambda episode: episode.task.data):
            while group := [Rollout(episode) for episode in itertools.islice(same, _GROUP)]:
                pending.append(asyncio.create_task(grader_runner.grade("rows", group)))
                for scores in await pending.popleft() if len(pending) > _GROUPS_AHEAD else ():
                    yield scores["grader"]
        while pending:
            for scores in await pending.popleft():
                yield scores["grader"]
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        grader_runner.close()


def _episodes(path: str) -> Iterator[Episode]:
    for place, row in read_rows(path):
        task = Task(place, [], {column_name(name): value for name, value in row.items()} | row, place)
        for name in [name for name in row if name != "completion" and column_name(name) == "completion"]:
            del task.data[name]
        if "completion" not in task.data and "response" in task.data:
            task.data["completion"] = task.data.pop("response")
        if "completion" not in task.data:
            raise UserError(
                f"{place}: the reply to grade must be in `completion`, but this row has: {', '.join(row)}.\n"
                "Rename the column."
            )
        reply: Any = task.data.pop("completion")
        reply = reply[-1].get("content") if isinstance(reply, list) and reply and isinstance(reply[-1], dict) else reply
        prompt: Any = next(filter(None, map(task.data.get, _PROMPT_COLUMNS)), [])
        task.messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": str(prompt)}]
        text = json.dumps(reply) if isinstance(reply, list | dict) else "" if reply is None else str(reply)
        yield Episode.from_text(task, text)
