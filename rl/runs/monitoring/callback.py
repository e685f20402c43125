"""What takes a run's figures as they come."""

import math
from typing import Any

Row = dict[str, Any]


class Callback:
    """Is told of each step and evaluation. Prometheus, TensorBoard and Weights & Biases each have one."""

    def restore(self, step: int, evaluations: list[Row]) -> None:
        """The run goes on from this step, and anything later was undone."""

    def step(self, row: Row) -> None:
        """A line of metrics.jsonl."""

    def evaluation(self, row: Row) -> None:
        """A line of evals.jsonl."""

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
