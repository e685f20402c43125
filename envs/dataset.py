"""Tasks from the rows of data files."""

from dataclasses import dataclass
from pathlib import Path

import rl

from .prompts import columns_of, fill
from .skills import read_skills, with_system


@dataclass
class Dataset(rl.RowEnv):
    """One reply to each row. Without `prompt`, the row's own prompt or messages are used."""

    prompt: str | None = None
    system: str | None = None
    skills: list[Path] | Path | None = None

    def __post_init__(self) -> None:
        self._needed = {key: columns_of(getattr(self, key) or "") for key in ("prompt", "system")}
        self._skills = read_skills(self.skills)

    def messages(self, row: rl.Layout) -> list[rl.Message]:
        if self.system is not None:
            row.ignore("system")
        if self.prompt is None:
            messages = super().messages(row)
        else:
            messages = [{"role": "user", "content": self._filled("prompt", row)}]
        if self.system is not None:
            messages.insert(0, {"role": "system", "content": self._filled("system", row)})
        return with_system(messages, self._skills)

    def _filled(self, key: str, row: rl.Layout) -> str:
        as_what = "the prompt" if key == "prompt" else "the system message"
        values = {column: row.use(column, as_what) for column in self._needed[key]}
        missing = [column for column in values if not row.has(column)]
        if missing:
            raise row.lacks(f"the {key} uses {{{missing[0]}}}", f"Change envs.*.{key}, or rename the column.")
        blank = [column for column, value in values.items() if value is None]
        if not blank and key == "prompt" and not any(str(value).strip() for value in values.values()):
            blank = list(values)
        if blank:
            raise rl.UserError(f"{row.place}: its `{blank[0]}` is blank.\nFill it in, or remove the row.")
        return fill(getattr(self, key), values)
