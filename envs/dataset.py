"""Tasks from the rows of data files."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import rl

from .prompts import columns_of, fill

_PROMPT_COLUMNS = ("messages", "prompt", "question", "problem", "instruction", "input", "query", "text")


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
        for place, row in rl.read_rows(source) if source else ():
            # From the contents, so that an id survives reordering the file or saving it in another format.
            identity = hashlib.blake2b(json.dumps(row, sort_keys=True, default=str).encode(), digest_size=8)
            yield rl.Task(identity.hexdigest(), self._messages(place, row), row, place)

    def _messages(self, place: str, row: dict[str, Any]) -> list[rl.Message]:
        for key, columns in self._needed.items():
            if missing := [column for column in columns if row.get(column) is None]:
                raise rl.UserError(
                    f"{place}: the {key} uses {{{missing[0]}}}, but this row has: {_present(row)}.\n"
                    f"Change envs.*.{key}, or rename the column."
                )
        content = _own_prompt(place, row) if self.prompt is None else fill(self.prompt, row)
        messages = content if isinstance(content, list) else [{"role": "user", "content": str(content)}]
        if isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant":
            # The last reply of a chat is its reference answer, which the policy must not see.
            row.setdefault("answer", messages[-1].get("content"))
            messages = messages[:-1]
        if self.system is None:
            return messages
        return [{"role": "system", "content": fill(self.system, row)}, *messages]


def _present(row: dict[str, Any]) -> str:
    return ", ".join(column for column, value in row.items() if value is not None)


def _own_prompt(place: str, row: dict[str, Any]) -> Any:
    for column in _PROMPT_COLUMNS:
        if row.get(column):
            return row[column]
    raise rl.UserError(
        f"{place}: no prompt was found among the columns: {_present(row)}.\n"
        "Set envs.*.prompt, such as '{question}', or rename the column."
    )
