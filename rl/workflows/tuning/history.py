"""The folder of candidates, which proposers read. Nothing about held-out tasks is ever written to it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl.core.disk import sync, write_atomically
from rl.core.secrets import scrub
from rl.runs.storage.files import remove_folder, replace_folder, to_lines
from rl.workflows.tuning.source import Source, read_source, write_source

Row = dict[str, Any]

_GUIDE = """# Improving a harness

A harness is a program that answers a task by calling a fixed language model. Write the next candidate: one that scores
higher on new tasks, or as high with fewer tokens. Remembering the tasks in these traces is of no use on new ones.

`candidate/` holds a copy of the best so far. Change it in place. It is started as `{command}`, once for each task:

- The prompt is on standard input, and all the task's messages are in `messages.json`.
- It calls the model through OpenAI's chat completions, at `OPENAI_BASE_URL` with `OPENAI_API_KEY`. It must do so at
  least once. Replies have at most {max_new_tokens} tokens, and sampling settings are ignored.
- What it prints is its answer. If it prints nothing, the model's last reply is.
- It has Python, but no network, and no files other than its own.

`history/` holds every candidate so far. `000` is where the search began.

| Path | Holds |
|---|---|
| `summary.jsonl` | For each: `name`, `status`, `score`, `tokens` of an average task, and its most common `error` |
| `NNN/source/` | Its files |
| `NNN/scores.json` | Its line of the summary |
| `NNN/traces.jsonl` | For each episode: `messages`, `calls` to the model, `output`, `log`, `error`, `reward`{data} |
| `NNN/notes.txt` | What its proposer printed |
"""


@dataclass(frozen=True)
class Candidate:
    """One harness's folder, with its scores once it has been tried."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def files(self) -> list[Path]:
        return sorted((self.path / "source").glob("*"))

    @property
    def source(self) -> Source:
        return read_source(self.files)

    @property
    def scores(self) -> Row:
        """Empty until it has been tried."""
        return json.loads(path.read_text()) if (path := self.path / "scores.json").exists() else {}


class History:
    """Every candidate so far, each in a numbered folder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def describe(self, command: str, max_new_tokens: int, shows_answers: bool) -> None:
        self.path.mkdir(exist_ok=True)
        data = ", and the task's `data`" * shows_answers
        write_atomically(
            self.path / "README.md", _GUIDE.format(command=command, max_new_tokens=max_new_tokens, data=data)
        )
        self._summarise()

    def all(self) -> list[Candidate]:
        folders = (path for path in self.path.glob("[0-9]*") if path.name.isdigit())
        return [Candidate(path) for path in sorted(folders, key=lambda path: int(path.name))]

    def add(self, source: Source, notes: str, scores: Row | None = None) -> Candidate:
        """The folder is whole or absent. A proposal that cannot be tried comes with its `scores`."""
        partial, name = self.path / ".partial", f"{max((int(c.name) for c in self.all()), default=-1) + 1:03d}"
        remove_folder(partial)
        partial.mkdir()
        write_source(partial / "source", source)
        (partial / "notes.txt").write_text(scrub(notes), errors="replace")
        if scores:
            (partial / "scores.json").write_text(to_lines([{"name": name, **scores}]))
        for path in partial.rglob("*"):
            sync(path)
        replace_folder(partial, self.path / name)
        self._summarise()
        return Candidate(self.path / name)

    def record(self, candidate: Candidate, scores: Row, traces: list[Row]) -> None:
        write_atomically(candidate.path / "traces.jsonl", to_lines(traces))
        write_atomically(candidate.path / "scores.json", to_lines([{"name": candidate.name, **scores}]))
        self._summarise()

    def _summarise(self) -> None:
        write_atomically(self.path / "summary.jsonl", to_lines(filter(None, (c.scores for c in self.all()))))

    def front(self) -> list[Candidate]:
        """Those that no other beats on both score and tokens, best score first."""
        scored = {c: scores for c in self.all() if (scores := c.scores).get("status") == "scored"}
        kept: list[Candidate] = []
        for candidate in sorted(scored, key=lambda c: (-round(scored[c]["score"], 9), scored[c]["tokens"])):
            if not kept or scored[candidate]["tokens"] < scored[kept[-1]]["tokens"]:
                kept.append(candidate)
        return kept
