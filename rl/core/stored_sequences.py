"""Sequences as the driver holds them: where their tokens are, and what a rank must add when it loads them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rl.core.groups import Reference, TokenSpan, unpack
from rl.core.sequences import Sequence
from rl.core.types import Rollout

EpisodeKey = tuple[int, int]
"""The key of a group's reference, and an episode's index in that group."""


class Moments(NamedTuple):
    """All that the driver knows about a field that has a value for each token."""

    mean: float
    variance: float
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray, counts: np.ndarray | None = None) -> "Moments":
        values = values.astype(np.float64)
        mean = np.average(values, weights=counts)
        variance = np.average((values - mean) ** 2, weights=counts)
        return cls(float(mean), float(variance), float(values.min()), float(values.max()))


@dataclass
class StoredSequence:
    """The trained tokens of the episode `index` of a group."""

    group: Reference
    index: int
    targets: int
    cost: int
    advantage: float = 0.0
    gains: tuple[TokenSpan, ...] = ()
    """What some of its tokens add to `advantage`."""
    computed: tuple[tuple[Reference, int], ...] = ()
    """Fields that the learner has computed for many sequences, each with where this one's values begin."""
    computed_advantages: Moments | None = None
    """Set if those fields replace the advantages."""
    whitening: tuple[float, float] | None = None
    """What is subtracted from the advantages, and what they are then divided by."""
    weight: float | None = None
    staleness: dict[int, int] = field(default_factory=dict)
    """For each version among its tokens, how many steps the learner is ahead."""

    def __len__(self) -> int:
        return self.targets

    @property
    def episode(self) -> EpisodeKey:
        """The same for its copies in each of a step's updates."""
        return self.group.key, self.index

    def weighted(self, weight: float) -> "StoredSequence":
        return replace(self, weight=weight)

    @property
    def advantages(self) -> Moments:
        """Before whitening."""
        if self.computed_advantages:
            return self.computed_advantages
        if not self.gains:
            value = float(np.float32(self.advantage))
            return Moments(value, 0.0, value, value)
        edges = np.unique([0, self.targets, *(edge for start, end, _ in self.gains for edge in (start, end))])
        return Moments.of(self._advantages_at(edges[:-1]), np.diff(edges))

    def given_advantages(self) -> np.ndarray:
        """Each token's `advantage` with its `gains`."""
        return self._advantages_at(np.arange(self.targets))

    def _advantages_at(self, positions: np.ndarray) -> np.ndarray:
        values = np.full(len(positions), self.advantage, np.float32)
        for start, end, gain in self.gains:
            values[slice(*positions.searchsorted((start, end)))] += gain
        return values

    def load(self, rollout: Rollout, values: Mapping[int, Any]) -> Sequence:
        sequence = Sequence.of_calls(rollout.trained_calls)
        sequence.fields |= self._origins(rollout) | {"advantages": self.given_advantages()}
        for reference, start in self.computed:
            for name, column in values[reference.key].items():
                sequence.fill(name, column[start : start + self.targets])
        if self.whitening:
            mean, scale = self.whitening
            sequence.fill("advantages", (sequence.fields["advantages"].astype(np.float64) - mean) / scale)
        if self.weight is not None:
            sequence.fill("weight", self.weight)
        return sequence

    def _origins(self, rollout: Rollout) -> dict[str, np.ndarray]:
        """What each trained token is, and where it came from, for a loss that wants to know."""
        views = [call.view for call in rollout.trained_calls]
        # A call that was made by hand may have no versions.
        runs = [run for view in views for run in view.sample.versions or [(0, view.sample.tokens)]]
        versions, counts = zip(*runs, strict=True)
        return {
            "ids": np.concatenate([np.array(view.sampled_ids(), np.int64) for view in views]),
            "turns": np.repeat(np.arange(len(views)), [view.sample.tokens for view in views]),
            "versions": np.repeat(versions, counts),
            "staleness": np.repeat([self.staleness.get(version, 0) for version in versions], counts),
        }


def attach_fields(sequences: list[StoredSequence], columns: Reference, figures: list[dict[str, Moments]]) -> None:
    """`columns` holds each field's values for these sequences, end to end."""
    start = 0
    for sequence, own in zip(sequences, figures, strict=True):
        sequence.computed += ((columns, start),)
        sequence.computed_advantages = own.get("advantages", sequence.computed_advantages)
        start += len(sequence)


def handles_of(sequences: Iterable[StoredSequence]) -> dict[int, Any]:
    """By key, all that must be fetched to load them."""
    handles = {}
    for sequence in sequences:
        handles[sequence.group.key] = sequence.group.handle
        for reference, _ in sequence.computed:
            handles[reference.key] = reference.handle
    return handles


def load_sequences(sequences: list[StoredSequence], values: Mapping[int, Any]) -> list[Sequence]:
    """`values` are those that `handles_of` stands for."""
    groups = {key: unpack(values[key]) for key in {sequence.group.key for sequence in sequences}}
    return [sequence.load(groups[sequence.group.key][sequence.index], values) for sequence in sequences]


def divide(sequences: list[StoredSequence], replicas: int) -> list[slice]:
    """Stretches of about equal cost. They keep the order, so that a group's prompt is fetched and computed once."""
    costs = np.array([sequence.cost for sequence in sequences], np.int64)
    middles = np.cumsum(costs) - costs / 2
    cuts = middles.searchsorted(np.arange(replicas + 1) * costs.sum() / replicas).tolist()
    return list(map(slice, cuts, cuts[1:]))
