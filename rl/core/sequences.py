"""What the training step takes: sequences with per-token targets. It knows no groups or rewards."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rl.core.kept_sets import KeptSets
from rl.core.transcript import CallView

if TYPE_CHECKING:
    from rl.core.types import Call


@dataclass
class Path:
    """Token ids, and the positions among them that are trained. The last id is one of those."""

    ids: np.ndarray
    targets: np.ndarray
    routes: np.ndarray | None = None
    """The experts that the engine chose, if it recorded them. There is a row for each of `ids[:-1]`."""
    kept: KeptSets | None = None
    """What each target was drawn from, if that was not the whole vocabulary. It is scored among those tokens alone."""


@dataclass
class Sequence:
    """What a loss sees as one row, such as an episode. Each field has a value for each target."""

    paths: list[Path]
    fields: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(len(path.targets) for path in self.paths)

    def fill(self, name: str, values: float | np.ndarray) -> None:
        self.fields[name] = np.broadcast_to(np.asarray(values, dtype=np.float32), len(self)).copy()

    def weighted(self, weight: float) -> "Sequence":
        """A copy in which each target has this share of the loss."""
        copy = Sequence(self.paths, dict(self.fields))
        copy.fill("weight", weight)
        return copy

    @classmethod
    def of_calls(cls, calls: Iterable["Call"]) -> "Sequence":
        """Targets are the sampled ids, in order. A call that continues the one before shares its path."""
        runs: list[list[CallView]] = []
        logprobs = [np.empty(0, np.float32)]
        for view in (call.view for call in calls):
            if not (runs and view.continues(runs[-1][-1])):
                runs.append([])
            runs[-1].append(view)
            logprobs.append(np.asarray(view.sample.logprobs, np.float32))
        return cls([_path(run) for run in runs], {"sampling_logprobs": np.concatenate(logprobs)})


def _path(run: list[CallView]) -> Path:
    """Of calls that each continue the one before, so that the last holds all the ids."""
    targets = np.concatenate([np.arange(view.context_length, view.length, dtype=np.int32) for view in run])
    routes = run[-1].route_parts()
    return Path(np.array(run[-1].ids(), np.int32), targets, np.concatenate(routes) if routes else None, _kept_sets(run))


def _kept_sets(run: list[CallView]) -> KeptSets | None:
    samples = [view.sample for view in run]
    if not any(sample.kept for sample in samples):
        return None
    if len(samples) == 1:
        return samples[0].kept
    joined = KeptSets()
    for sample in samples:
        joined.extend(sample.kept or KeptSets.untruncated(sample.tokens))
    return joined
