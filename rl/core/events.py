"""How any part of a run tells of something that happened. docs/faults.md lists the kinds."""

from typing import Any, Protocol


class Report(Protocol):
    """Takes an event's kind, a sentence for the user, and any details for `events.jsonl`."""

    def __call__(self, kind: str, text: str, **details: Any) -> None: ...
