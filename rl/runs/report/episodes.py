"""One run's episodes, read a step or a group at a time."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl.data.columns import COLUMNS
from rl.runs.folder import SPLITS, RunFolder
from rl.runs.monitoring.callback import numbers
from rl.runs.report.index import group_at, index_entry, may_hold, parse, read_raw, rounded, skim_groups
from rl.runs.report.tokens import Speller
from rl.runs.report.transcript import delegations_of, message_turn, texts_in, turns_of
from rl.runs.storage.calls import expand_calls

Record = dict[str, Any]

_DETAIL_CHARACTERS = 20_000


class Episodes:
    """`run` may be replaced by a later view of the same folder."""

    def __init__(self, run: RunFolder, warn: Callable[[str], None]) -> None:
        self.run = run
        self._speller = Speller(run, warn)

    @functools.cached_property
    def _envs(self) -> Record:
        """Read with the first episode, since a run that is starting has no recipe yet."""
        return self.run.recipe().get("envs", {})

    def path(self, split: str, step: int) -> Path:
        return self.run.episodes_path(step, SPLITS[split])

    def search(self, split: str, step: int, text: str) -> list[tuple[int, int]]:
        """The episodes that hold this text in any case, each as its group's line and its place in the group."""
        path, wanted = self.path(split, step), text.lower()
        if not may_hold(path, text):
            return []

        def holds(value: Any) -> bool:
            return any(wanted in own.lower() for own in texts_in(value))

        found = []
        for line, records in skim_groups(path):
            group = self._texts(_expanded(records))
            is_in_task = holds(group["about"])
            found += [(line, place) for place, episode in enumerate(group["told"]) if is_in_task or holds(episode)]
        return found

    def group(self, split: str, step: int, line: int) -> Record:
        return self.describe(line, group_at(self.path(split, step), line), self.token_metrics(split, step))

    def token_metrics(self, split: str, step: int) -> dict[tuple[Any, ...], Record]:
        """What the learner recorded about the tokens of some of the step's episodes."""
        path = self.run.episodes_path(step, "token_metrics")
        rows = (parse(path, *line) for line in read_raw(path)) if split == "train" and path.exists() else ()
        return {_key(row): row for row in rows}

    def describe(self, line: int, records: list[Record], token_metrics: dict[tuple[Any, ...], Record]) -> Record:
        """A group's entry in the index, with all its text and its tokens' figures."""
        records = _expanded(records)
        group = index_entry(line, records) | self._texts(records)
        for record, episode in zip(records, group["told"], strict=True):
            replies = [turn for turn in episode["turns"] if "isTrained" in turn]
            for call, reply in zip(record["calls"], replies, strict=True):
                reply["tokens"] = self._speller.tokens(call)
            if recorded := token_metrics.get(_key(record)):
                _add_learners_figures([reply["tokens"] for reply in replies if reply["isTrained"]], recorded)
        return group

    def _texts(self, records: list[Record]) -> Record:
        first = records[0]
        opening: Record = next((record["calls"][0] for record in records if record["calls"]), {"messages": []})
        about = {
            "id": {"text": first["task"]},
            "prompt": [message_turn(message) for message in opening["messages"]],
            "tools": [tool.get("function", tool).get("name") for tool in opening.get("tools") or ()],
            "references": self._references(first["env"], first["data"]),
            "data": _detail(first["data"]),
        }
        return {"about": about, "told": [_told(record, opening["messages"]) for record in records]}

    def _references(self, env: str, data: Record) -> list[Record]:
        """The columns that the graders name. If they name none, the first that usually holds the answer."""
        graders = (self._envs.get(env) or {}).get("graders", {}).values()
        named = [grader["column"] for grader in graders if isinstance(grader.get("column"), str)]
        usual = [column for column in (*COLUMNS["answer"], *COLUMNS["tests"]) if data.get(column) is not None]
        cells = {column: _cell(data, column) for column in named or usual[:1]}
        return [{"column": column, **_detail(value)} for column, value in cells.items() if value is not None]


def _expanded(records: list[Record]) -> list[Record]:
    return [record | {"calls": expand_calls(record["calls"], with_context_ids=False)} for record in records]


def _key(row: Record) -> tuple[Any, ...]:
    return row["env"], row["task"], row["epoch"], row["episode"]


def _cell(data: Record, column: str) -> Any:
    """`a.b` names a nested column."""
    outer, _, inner = column.partition(".")
    if column not in data and isinstance(data.get(outer), dict):
        return data[outer].get(inner)
    return data.get(column)


def _told(record: Record, prompt: list[Record]) -> Record:
    info = dict(record["info"])
    if delegations_of(record):  # They are among the turns.
        del info["delegations"]
    scores = [
        {
            "name": name,
            "value": rounded(score["value"]) if score["applies"] else "n/a",
            "parts": numbers(score["parts"]),
            "text": score["error"] or "",
        }
        for name, score in record["scores"].items()
    ]
    problem = {"text": record.get("dropped") or record["error"] or ""}
    return {"problem": problem, "scores": scores, "info": _detail(info), "turns": turns_of(record, prompt)}


def _add_learners_figures(replies: list[Record], recorded: Record) -> None:
    """The recorded lists run through an episode's trained replies, end to end."""
    counts = [len(tokens["lengths"]) + len(tokens["beyond"]) for tokens in replies]
    if sum(counts) != len(recorded["logprobs"]):
        return  # A method of the user's own may train other tokens than the sampled ones.
    start = 0
    for tokens, count in zip(replies, counts, strict=True):
        own = slice(start, start + count)
        tokens |= {"advantages": recorded["advantages"][own], "entropy": recorded["entropy"][own]}
        tokens["learnerLogprobs"] = recorded["logprobs"][own]
        start += count


def _detail(value: Any) -> Record:
    is_empty = value is None or value == {}
    text = "" if is_empty else value if isinstance(value, str) else json.dumps(value, indent=1, ensure_ascii=False)
    return {"text": text[:_DETAIL_CHARACTERS], "isCut": len(text) > _DETAIL_CHARACTERS}
