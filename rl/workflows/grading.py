"""`rl grade`: a grader on the rows of a file, without Ray."""

import asyncio
import itertools
import json
import sys
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rl.config.grader import GraderConfig
from rl.config.load import load_grader
from rl.core.concurrency import run_to_completion
from rl.core.errors import RunError, UserError
from rl.core.types import Episode, Rollout, Score, Task
from rl.data import chats
from rl.data.columns import COLUMNS, column_name
from rl.data.layouts import Layout
from rl.data.rows import read_rows
from rl.rollout.grading.runner import GraderRunner
from rl.rollout.grading.verdict import Unsuitable
from rl.runs.storage.files import to_json
from rl.runs.storage.records import score_to_json

_GROUP = 64
_GROUPS_AHEAD = 32
_GRADED = COLUMNS["completion"][:2]  # Any other reply in a row is a reference.


def grade(use: str, path: str, overrides: Sequence[str], processes: int) -> None:
    """Prints a line of JSON for each row, and then a summary."""
    scores = run_to_completion(_print_scores(load_grader(use, overrides), path, processes))
    if scores.rows and scores.unsuitable == scores.rows:
        raise UserError(f"No row can be graded: {scores.first_error}.\nCorrect the file, or the grader's options.")
    if scores.rows and scores.crashes == scores.rows:
        raise RunError(f"The grader failed on all {scores.rows} rows: {scores.first_error}")
    text = f"{scores.scored} of {scores.rows} rows have a score"
    if scores.scored:
        text += f", with a mean of {scores.total / scores.scored:.3f}"
    if scores.crashes:
        text += f". The grader failed on {scores.crashes}"
    print(f"{text}.", file=sys.stderr)


@dataclass
class _Tally:
    """What the summary says."""

    rows: int = 0
    scored: int = 0
    total: float = 0.0
    unsuitable: int = 0
    crashes: int = 0
    first_error: str | None = None


async def _print_scores(grader: GraderConfig, path: str, processes: int) -> _Tally:
    tally, kinds = _Tally(), set[str]()
    async for score in grade_file(grader, path, processes):
        line = score_to_json(score)
        print(to_json({"score": line.pop("value"), **line}), flush=True)
        tally.rows += 1
        if score.value is not None and score.applies:
            tally.scored += 1
            tally.total += score.value
        if score.crash:
            tally.crashes += 1
            tally.unsuitable += isinstance(score, Unsuitable)
            tally.first_error = tally.first_error or score.error
            if score.crash.kind not in kinds and score.crash.traceback and not isinstance(score, Unsuitable):
                print(score.crash.traceback, file=sys.stderr)
            kinds.add(score.crash.kind)
    return tally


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
        names = {column_name(name): name for name in row}
        column = next((names[name] for name in _GRADED if name in names), None)
        if column is None:
            raise Layout(place, row).lacks("the reply to grade must be in `completion`", "Rename the column.")
        reply: Any = row.pop(column)
        if chats.is_chat(reply) and isinstance(reply, list):
            reply = reply[-1].get("content", reply[-1].get("value"))
        text = json.dumps(reply) if isinstance(reply, list | dict) else "" if reply is None else str(reply)
        yield Episode.from_text(_task(Layout(place, row)), text)


def _task(row: Layout) -> Task:
    """As the environment `dataset` would make it, but a grader may need no prompt."""
    messages = row.prompt() if row.column("prompt") else []
    answer = row.reference(without=_GRADED)
    if messages and messages[-1]["role"] == "assistant":
        last = messages.pop()
        answer = last["content"] if answer is None else answer
    return Task(row.place, messages, row.data | ({} if answer is None else {"answer": answer}), row.place)
