"""A step's episodes in brief, for listing, filtering and searching. No token is parsed that need not be."""

import gzip
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl.core.errors import UserError
from rl.core.groups import ending

Record = dict[str, Any]

FLAGS = ("cut off", "dropped", "grader error", "environment error", "updated in flight", "tied group")
_FAULTS = sum(1 << FLAGS.index(flag) for flag in ("dropped", "grader error", "environment error"))
_PREVIEW_CHARACTERS = 160
# Most of a line's bytes. Within a string the quotes would be escaped, so no text can match.
_BULK = re.compile(rb'"(context_ids|new_context_ids|logprobs)": ?\[[-+0-9.eE, ]*\]')


def read_raw(path: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """The lines of an episode file from `start` on, each with its number from 0."""
    try:
        with gzip.open(path) as file:
            yield from itertools.islice(enumerate(file), start, None)
    except FileNotFoundError as error:
        raise UserError(f"{path} is gone.\nThe run may have returned to a checkpoint. Choose another step.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged: {error}.\nDelete it, or copy it again.") from error


def parse(path: Path, number: int, line: bytes) -> Record:
    try:
        return json.loads(line)
    except ValueError as error:
        raise UserError(f"{path}, line {number + 1} is damaged.\nDelete that line.") from error


def skim_groups(path: Path) -> Iterator[tuple[int, list[Record]]]:
    """Each group's first line number, and its records without their contexts' ids or log-probabilities."""
    numbered = ((number, parse(path, number, _BULK.sub(rb'"\1":[]', line))) for number, line in read_raw(path))
    for draw, lines in itertools.groupby(numbered, lambda pair: _draw(pair[1])):
        if draw:
            numbers, records = zip(*lines, strict=True)
            yield numbers[0], list(records)


def _draw(record: Record) -> tuple[str, str, int] | None:
    """None for a row that is no episode, which a method of the user's own may write."""
    return (record["env"], record["task"], record["epoch"]) if "calls" in record and "scores" in record else None


def read_groups(path: Path, entries: list[Record]) -> Iterator[tuple[int, list[Record]]]:
    """The whole records of these groups of the index, which are in the file's order. Other lines are not parsed."""
    lines = read_raw(path)
    for entry in entries:
        first, size = entry["line"], len(entry["episodes"])
        own = itertools.islice((pair for pair in lines if pair[0] >= first), size)
        yield first, [parse(path, number, line) for number, line in own]


def group_at(path: Path, first: int) -> list[Record]:
    """The whole records of the group that begins at this line."""
    records = (parse(path, number, line) for number, line in read_raw(path, first))
    draw, own = next(itertools.groupby(records, _draw), (None, iter(())))
    if not draw:
        raise UserError(f"{path} has no episode at line {first + 1}.\nChoose an episode from the list.")
    return list(own)


def index_of(path: Path) -> list[Record]:
    return [index_entry(line, records) for line, records in skim_groups(path)]


def index_entry(line: int, records: list[Record]) -> Record:
    rewards = [record["reward"] for record in records if record["reward"] is not None]
    is_tied = len(rewards) > 1 and len(set(rewards)) == 1
    first_calls = (record["calls"][0] for record in records if record["calls"])
    prompt = next((call.get("messages") or call.get("new_messages") for call in first_calls), None)
    return {
        "line": line,
        "env": records[0]["env"],
        "task": records[0]["task"],
        "asked": content_text(prompt[-1].get("content"))[:_PREVIEW_CHARACTERS] if prompt else "",
        "episodes": [_brief(record, is_tied) for record in records],
    }


def has_fault(entry: Record) -> bool:
    return any(episode["flags"] & _FAULTS for episode in entry["episodes"])


def _brief(record: Record, is_tied: bool) -> Record:
    calls, scores = record["calls"], record["scores"]
    # Every grader of an episode whose environment failed repeats that error.
    failed_graders = [name for name, score in scores.items() if score["error"] and not record["error"]]
    flags = {
        "cut off": record["truncated"],
        "dropped": record.get("dropped"),
        "grader error": failed_graders,
        "environment error": record["error"],
        "updated in flight": len(set().union(*(call["versions"] for call in calls))) > 1,
        "tied group": is_tied,
    }
    last_reply = record["completion"] or (calls[-1]["text"] if calls else "")
    return {
        "reward": rounded(record["reward"]),
        "advantage": rounded(record.get("advantage")),
        "tokens": sum(len(call["sampled_ids"]) for call in calls),
        "flags": sum(1 << bit for bit, name in enumerate(FLAGS) if flags[name]),
        "ending": ending(record["error"], record["out_of_context"], record["truncated"], record["info"]),
        "scores": {name: rounded(score["value"]) for name, score in scores.items() if score["applies"]},
        "failedGraders": failed_graders,
        "replied": last_reply[:_PREVIEW_CHARACTERS],
    }


def may_hold(path: Path, text: str) -> bool:
    """A quick test on the file's bytes, which spares most steps their parsing when the text is rare."""
    words = [word.encode() for word in re.findall("[a-z0-9]+", text.lower())]  # JSON escapes none of these.
    lines = (line.lower() for _, line in read_raw(path))
    return any(all(word in line for word in words) for line in lines)


def content_text(content: Any) -> str:
    """A message's content, which may be a list of parts."""
    if isinstance(content, list):
        return "\n".join(map(content_text, content))
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return content["text"]
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False) if content else ""


def rounded(value: float | None) -> float | None:
    return None if value is None or not math.isfinite(value) else float(f"{value:.6g}")
