"""Which versions are the run's own weights, also after it has gone back to a checkpoint. Plain Python with no I/O.

Going back undoes the later steps, and tokens that their weights sampled must not be trained. But a step that trains the
same episodes with the same scores again arrives at the same weights, and so makes the old version its own again. That
is retracing. It goes on until a batch differs.
"""

import json
from collections.abc import Container
from dataclasses import asdict, dataclass, field
from typing import Any

import xxhash

from rl.core.groups import RolloutGroup
from rl.core.types import Draw


@dataclass
class _Step:
    """The weights after one step."""

    digest: str | None
    """Of its batch and all those before. It is None where the history begins without one."""
    draws: list[Draw] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)


class WeightHistory:
    """The steps up to `reached` are the run's. Any later ones were undone, and may yet be retraced."""

    def __init__(self, reached: int, digest: str | None) -> None:
        self.reached = reached
        self._steps = {reached: _Step(digest)}

    @classmethod
    def from_json(cls, saved: dict[str, Any], reached: int, digest: str | None) -> "WeightHistory | None":
        """None if the checkpoint with this step and digest is no part of that history."""
        history = cls(reached, digest)
        history._steps = {
            int(number): _Step(step["digest"], [Draw(*draw) for draw in step["draws"]], step["versions"])
            for number, step in saved.items()
        }
        if reached not in history._steps or history.digest != digest:
            return None
        last = reached
        while last + 1 in history._steps:
            last += 1
        history._forget_after(last)
        return history

    def to_json(self) -> dict[str, Any]:
        return {str(number): asdict(step) for number, step in self._steps.items()}

    @property
    def digest(self) -> str | None:
        return self._steps[self.reached].digest

    @property
    def next_batch(self) -> list[Draw] | None:
        """The draws that would retrace a step, if there is one to retrace."""
        undone = self._steps.get(self.reached + 1)
        return undone.draws if undone else None

    @property
    def last_step(self) -> int:
        """It is after `reached` while there are steps to retrace."""
        return max(self._steps)

    def versions(self, first: int = 0, last: int | None = None) -> set[int]:
        """Of the steps from `first` to `last`."""
        last = self.last_step if last is None else last
        return {version for number, step in self._steps.items() if first <= number <= last for version in step.versions}

    def add_version(self, version: int) -> None:
        self._steps[self.reached].versions.append(version)

    def keep_versions(self, known: Container[int]) -> None:
        """A bucket may not have heard of the last versions before a kill."""
        for step in self._steps.values():
            step.versions = [version for version in step.versions if version in known]

    def is_retraced_by(self, batch: list[RolloutGroup]) -> bool:
        undone = self._steps.get(self.reached + 1)
        return undone is not None and undone.digest == _digest(self.digest, batch)

    def advance(self, batch: list[RolloutGroup]) -> None:
        """The next step trains this batch."""
        if not self.is_retraced_by(batch):
            self.stop_retracing()
            self._steps[self.reached + 1] = _Step(_digest(self.digest, batch), [group.draw for group in batch])
        self.reached += 1

    def stop_retracing(self) -> None:
        self._forget_after(self.reached)

    def forget(self, steps: range) -> None:
        self._steps = {number: step for number, step in self._steps.items() if number not in steps}

    def _forget_after(self, last: int) -> None:
        self._steps = {number: step for number, step in self._steps.items() if number <= last}


def _digest(before: str | None, batch: list[RolloutGroup]) -> str:
    episodes = [
        [
            group.draw,
            [rollout.reply_digest, rollout.surprise, rollout.tokens, rollout.cost, rollout.ending],
            rollout.failure is None,
            {name: [score.value, score.applies] for name, score in rollout.scores.items()},
            rollout.spans,
        ]
        for group in batch
        for rollout in group.rollouts
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps([before, episodes], sort_keys=True).encode())
