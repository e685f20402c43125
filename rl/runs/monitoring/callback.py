"""What takes a run's figures as they come."""

import math
from typing import Any

Row = dict[str, Any]


class Callback:
    """Is told of each step, evaluation and checkpoint. The constructor's arguments are its options.

    To finish the run early, raise `rl.StopTraining` in any method.
    """

    def restore(self, step: int, evaluations: list[Row]) -> None:
        """The run starts, resumes or rolls back to this step. `evaluations` are the lines of evals.jsonl so far."""

    def step(self, row: Row) -> None:
        """A line of metrics.jsonl."""

    def evaluation(self, row: Row) -> None:
        """A line of evals.jsonl."""

    def checkpoint(self, step: int, path: str) -> None:
        """The checkpoint at this path or URL is whole. It stays at least until this returns."""

    def close(self) -> None:
        """Nothing more will come."""


def numbers(row: Row, prefix: str = "") -> dict[str, float]:
    """The finite numbers in a line, by paths such as `envs/math/reward`."""
    found: dict[str, float] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            found |= numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            found[prefix + key] = value
    return found
