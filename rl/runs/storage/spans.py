"""Reading some steps of `timeline.jsonl`. A long run's has tens of megabytes, so the other lines are not parsed."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from rl.runs.folder import RunFolder
from rl.runs.storage.files import read_lines

_STEP = re.compile(r'\{"step": (\d+)')


def timeline_rows(run: RunFolder, is_wanted: Callable[[int], bool], kind: str = "") -> Iterator[dict[str, Any]]:
    """The lines of the wanted steps. With a `kind`, only those that name it."""

    def matches(line: str) -> bool:
        found = _STEP.match(line)
        return kind in line and (not found or is_wanted(int(found[1])))

    return read_lines(run.fetch(run.path / "timeline.jsonl"), matches)
