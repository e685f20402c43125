"""How any part of a run tells of something that happened. docs/faults.md lists the kinds."""

from typing import Any, Protocol


class Report(Protocol):
    def __call__(self, kind: str, text: str, **details: Any) -> None: ...
