"""Tasks from the rows of data files."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import rl

from .columns import is_blank, own_answer, own_prompt, plain, present
from .prompts import columns_of, fill


@dataclass
class Dataset(rl.Env):
    """One reply to each row. Without `prompt`, the row's own prompt or messages are used."""

    train: rl.DataSource | None = None
    eval: rl.DataSource | None = None
    prompt: str | None = None
    system: str | None = None

    def __post_init__(self) -> None:
        self._needed = {key: columns_of(getattr(self, key) or "") for key in ("prompt", "system")}

    def tasks(self, split: str) -> Iterator[rl.Task]:
        source = self.train if split == "train" else self.eval
        for place, row in rl.read_rows(source, split) if source else ():
            if not all(map(is_blank, row.values())):
                yield self._task(place, row)

    def _task(self, place: str, row: dict[str, Any]) -> rl.Task:
        data = row | {plain(name): value for name, value in row.items() if plain(name) not in row}
        task_id = _identity(data)
        if self.prompt is None:
            messages = own_prompt(place, data)
        else:
            messages = [{"role": "user", "content": self._filled("prompt", place, data)}]
        answer = own_answer(data)
        if messages and messages[-1]["role"] == "assistant":
            # The last reply of a chat is its reference answer, which the policy must not see.
            reply = messages.pop()["content"]
            answer = reply if answer is None else answer
        if not any(message["content"] for message in messages):
            raise rl.UserError(f"{place}: the prompt is empty.\nFill it in, or remove the row.")
        if self.system is not None:
            messages.insert(0, {"role": "system", "content": self._filled("system", place, data)})
        # A table has null where JSON Lines has no key, and a blank answer would reward an empty reply.
        data = {name: value for name, value in (data | {"answer": answer}).items() if value is not None}
        return rl.Task(task_id, messages, data, place)

    def _filled(self, key: str, place: str, data: dict[str, Any]) -> str:
        values = {column: data.get(column, data.get(plain(column))) for column in self._needed[key]}
        missing = [column for column, value in values.items() if value is None]
        if not missing and key == "prompt" and all(map(is_blank, values.values())):
            missing = list(values)
        if missing:
            raise rl.UserError(
                f"{place}: the {key} uses {{{missing[0]}}}, but this row has: {present(data)}.\n"
                f"Change envs.*.{key}, or rename the column."
            )
        return fill(getattr(self, key), values)


def _identity(data: dict[str, Any]) -> str:
    """From the contents, so that an id survives reordering the file or saving it in another format."""
    own = {name: value for name, value in data.items() if plain(name) == name or data[plain(name)] is not value}
    filled = {name: value for name, value in own.items() if value != ""}
    return hashlib.blake2b(json.dumps(_as_text(filled)).encode(), digest_size=8).hexdigest()


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted((str(key), _as_text(item)) for key, item in value.items() if item is not None)
    return [_as_text(item) for item in value] if isinstance(value, list) else str(value)
