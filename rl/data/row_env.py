"""The base of environments whose tasks are the rows of a data set."""

import functools
import hashlib
import json
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from rl.core.api import Env, asks_once
from rl.core.errors import UserError
from rl.core.plugins import DataSource, Function
from rl.core.types import Message, Task, derive_seed
from rl.data.columns import COLUMNS, column_name
from rl.data.layouts import Layout
from rl.data.media import require_text_only
from rl.data.reading import Chores, Reading

Share = Annotated[float, Field(ge=0, lt=1)]


def prompt_hash(messages: list[Message]) -> int:
    return derive_seed(json.dumps(messages, sort_keys=True, default=str))


def is_held_out(prompt: int, share: float) -> bool:
    """By the prompt's hash, so that its rows stay together, and stay where they are when others are added."""
    return prompt % 10_000 < 10_000 * share


@dataclass
class RowEnv(Env):
    """A task for each row, with all the options of docs/data.md. Override `messages` to build the prompt yourself."""

    train: list[DataSource] | DataSource | None = None
    eval: list[DataSource] | DataSource | None = None
    _: KW_ONLY
    columns: dict[str, str | Literal[False]] = field(default_factory=dict)
    filter: Function | dict[str, Any] | None = None
    transform: Function | None = None
    eval_share: Share = 0.0
    skip_unusable: Share = 0.0

    @functools.cached_property
    def _asks_once(self) -> bool:
        return asks_once(self)

    def messages(self, row: Layout) -> list[Message]:
        """The row's conversation. If it ends with a reply, that is the reference, and the policy does not see it."""
        # An agent may be meant to find the context with its tools.
        messages = row.prompt(with_context=self._asks_once)
        if "test_list" in row.data or "test_info" in row.data:
            column = row.column("prompt")
            if column not in COLUMNS["chat"] and isinstance(row.data.get(column or ""), str):
                messages[-1]["content"] += _naming_hint(row, messages[-1]["content"])
        return messages

    def tasks(self, split: str) -> Iterator[Task]:
        reading = self.reading()
        yield from self.read(split, reading)
        reading.require_few_skipped()

    def reading(self, key: str = "envs.*") -> Reading:
        """A record of one pass over the rows, for `read`."""
        return Reading(Chores(key, self.columns, self.filter, self.transform, self.skip_unusable))

    def read(self, split: str, reading: Reading) -> Iterator[Task]:
        """What `tasks` gives. It notes in `reading` what became of the rows."""
        if split == "eval":
            yield from self._tasks_of(self.eval, split, reading)
        if self.eval_share:
            tasks = self._tasks_of(self.train, "train", reading)
            yield from (t for t in tasks if is_held_out(prompt_hash(t.messages), self.eval_share) == (split == "eval"))
        elif split == "train":
            yield from self._tasks_of(self.train, split, reading)

    def _tasks_of(self, given: list[str] | str | None, split: str, reading: Reading) -> Iterator[Task]:
        sources, before = (
            [str(source) for source in (given if isinstance(given, list) else [given]) if source],
            reading.rows,
        )
        for row in reading.layouts(sources, split):
            try:
                task = self.task(row)
            except UserError as error:
                reading.skip(row.place, error)
                continue
            reading.note_prompt(row, task.messages)
            yield task
        if sources and reading.rows == before:
            chooser = "filter" if self.filter else "transform, which returned None for every row"
            remedy = f"Change envs.*.{chooser}" if reading.filtered else f"Export it again, or remove envs.*.{split}"
            raise UserError(f"{', '.join(sources)} has no rows{' that are kept' * bool(reading.filtered)}.\n{remedy}.")

    def task(self, row: Layout) -> Task:
        """Its id is a hash of the row."""
        require_text_only(row)
        data, task_id = row.data, _identity(row.data)
        messages = self.messages(row)
        answer = row.reference()
        if messages and messages[-1]["role"] == "assistant":
            reply = messages.pop()
            answer = (reply["content"] or reply.get("tool_calls")) if answer is None else answer
        if not any(message["content"] for message in messages if message["role"] != "system"):
            raise UserError(f"{row.place}: the prompt is empty.\nFill it in, or remove the row.")
        data["answer"] = answer
        if answer is None:  # Left blank, it would reward an empty reply.
            del data["answer"]
        return Task(task_id, messages, data, row.place, tools=row.tools() if self._asks_once else None)


def _naming_hint(row: Layout, question: str) -> str:
    """Where only the tests say what the function must be called, as in MBPP and KodCode."""
    match row.data:
        case {"test_list": [first, *_]}:
            return f"\nYour code must pass tests such as this one:\n{first}"
        case {"test_info": [{"function_declaration": str(declaration)}, *_]} if declaration not in question:
            row.use("test_info", "the prompt")
            return f"\nUse this declaration:\n{declaration}"
    return ""


def _identity(data: dict[str, Any]) -> str:
    """From the contents, so that an id survives reordering the file or saving it in another format."""
    own = [
        (name, value if isinstance(value, str) else _as_text(value))
        for name, value in data.items()
        if value not in (None, "") and (column_name(name) == name or data[column_name(name)] is not value)
    ]
    return hashlib.blake2b(ascii(sorted(own)).encode(), digest_size=8).hexdigest()


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted((str(key), _as_text(item)) for key, item in value.items() if item is not None)
    return [_as_text(item) for item in value] if isinstance(value, list) else str(value)
