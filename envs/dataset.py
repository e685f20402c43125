"""Tasks from the rows of data files."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rl

from .columns import is_blank, own_answer, own_prompt, plain, present
from .prompts import columns_of, fill
from .skills import read_skills, with_system


@dataclass
class Dataset(rl.Env):
    """One reply to each row. Without `prompt`, the row's own prompt or messages are used."""

    train: rl.DataSource | None = None
    eval: rl.DataSource | None = None
    prompt: str | None = None
    system: str | None = None
    skills: list[Path] | Path | None = None

    def __post_init__(self) -> None:
        self._needed = {key: columns_of(getattr(self, key) or "") for key in ("prompt", "system")}
        self._skills = read_skills(self.skills)

    def tasks(self, split: str) -> Iterator[rl.Task]:
        source = self.train if split == "train" else self.eval
        if not source:
            return
        place = None
        rows = rl.read_rows(source, split, text_only=True)
        for place, row in (pair for pair in rows if not all(map(is_blank, pair[1].values()))):
            yield self._task(place, row)
        if place is None:
            raise rl.UserError(f"{source} has no rows.\nExport it again, or remove envs.*.{split}.")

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
        messages = with_system(messages, self._skills)
        data["answer"] = answer
        if answer is None:  # Left blank, it would reward an empty reply.
            del data["answer"]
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
    own = [
        (name, value if isinstance(value, str) else _as_text(value))
        for name, value in data.items()
        if value not in (None, "") and (plain(name) == name or data[plain(name)] is not value)
    ]
    return hashlib.blake2b(ascii(sorted(own)).encode(), digest_size=8).hexdigest()


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted((str(key), _as_text(item)) for key, item in value.items() if item is not None)
    return [_as_text(item) for item in value] if isinstance(value, list) else str(value)
