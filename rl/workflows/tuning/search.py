"""The search: try what is untried, have the next candidate written, and stop at the budget."""

import time

from rl.config.serving import TuneConfig
from rl.core.errors import RunError, UserError
from rl.core.types import Task
from rl.runs.monitoring.display import Display
from rl.workflows.result import short
from rl.workflows.tuning.bench import Bench
from rl.workflows.tuning.history import Candidate, History
from rl.workflows.tuning.proposers import propose
from rl.workflows.tuning.sandboxed import REMEDY, is_sandboxed

_MAX_FAULTS = 3


def spent(config: TuneConfig, history: History) -> str | None:
    """The part of the budget that is used up, if any. A proposal that could not be tried costs only its time."""
    rows = [candidate.scores for candidate in history.all()]
    if not rows or not all(rows) or not history.front():
        return None
    for key, used in (
        ("candidates", sum(row["status"] != "unusable" for row in rows) - 1),
        ("max_tokens", sum(row.get("total_tokens", 0) for row in rows)),
        ("max_hours", sum(row["seconds"] for row in rows) / 3600),
    ):
        if (limit := getattr(config, key)) and used >= limit:
            return f"tune.{key}"
    return None


async def search(config: TuneConfig, history: History, bench: Bench, tasks: list[Task], display: Display) -> None:
    assert config.proposer
    faults, began = 0, time.monotonic()
    while not spent(config, history):
        if not (candidate := next((c for c in history.all() if not c.scores), None)):
            display.status("Waiting for the proposer")
            proposal = await propose(config.proposer, history)
            seconds = round(time.monotonic() - began, 1)
            verdict = {"status": "unusable", "error": proposal.fault, "seconds": seconds} if proposal.fault else None
            candidate = history.add(proposal.source, proposal.notes, verdict)
            faults = faults + 1 if verdict else 0
        if not candidate.scores:
            display.status(f"Trying {candidate.name} on {len(tasks)} tasks")
            scores, traces = await bench.measure(candidate, tasks, config.show_answers)
            if scores["status"] == "broken" and candidate == bench.start:
                raise UserError(f"The starting harness fails on every task: {scores['error']}\nCorrect it.")
            history.record(candidate, scores | {"seconds": round(time.monotonic() - began, 1)}, traces)
        began = time.monotonic()
        display.say(_line(candidate))
        if faults == _MAX_FAULTS:
            confined = f"\nIt ran in a sandbox. {REMEDY}" if is_sandboxed(config.proposer) else ""
            raise RunError(
                f"The proposer gave nothing new {faults} times in a row. Its output is in {candidate.path}/notes.txt\n"
                f"Correct it, and the same command resumes. To end the search here, lower tune.candidates.{confined}"
            )


def _line(candidate: Candidate) -> str:
    row = candidate.scores
    if row["status"] != "scored":
        return f"{candidate.name}  {row['status']}: {short(row['error'][-160:])}"
    failed = f"  {row['failed']} episodes failed" * bool(row["failed"])
    return f"{candidate.name}  score {row['score']:.3f}  {row['tokens']:,.0f} tokens a task{failed}"
