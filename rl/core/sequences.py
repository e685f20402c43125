"""What the training step takes: sequences with per-token targets. It knows no groups or rewards."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from rl.core.types import Call


@dataclass
class Path:
    """Token ids, and the positions among them that are trained. The last id is one of those."""

    ids: np.ndarray
    targets: np.ndarray


@dataclass
class Sequence:
    """What a loss sees as one row, such as an episode. Each field has a value for each target."""

    paths: list[Path]
    fields: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(len(path.targets) for path in self.paths)

    def fill(self, name: str, values: float | np.ndarray) -> None:
        self.fields[name] = np.broadcast_to(np.asarray(values, dtype=np.float32), len(self)).copy()

    @classmethod
    def of_calls(cls, calls: Iterable["Call"]) -> "Sequence":
        """Targets are the sampled ids, in order. A call that continues the one before shares its path."""
        runs: list[tuple[list[int], list[int]]] = []
        logprobs: list[float] = []
        for call in calls:
            ids = call.context_ids + call.sampled_ids
            targets = list(range(len(call.context_ids), len(ids)))
            if runs and call.context_ids[: len(runs[-1][0])] == runs[-1][0]:
                targets = runs.pop()[1] + targets
            runs.append((ids, targets))
            logprobs += call.logprobs
        paths = [Path(np.array(ids, np.int32), np.array(targets, np.int32)) for ids, targets in runs]
        return cls(paths, {"sampling_logprobs": np.array(logprobs, np.float32)})
