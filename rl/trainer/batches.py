"""What the loop trains in a step, where that comes from, and the figures of its updates."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from rl.algorithms.objective import OWN_METRIC
from rl.core.groups import RolloutGroup
from rl.core.types import Draw
from rl.learner.step import Objective
from rl.orchestrator.learner_pool import Update


@dataclass
class Batch:
    """A step's work: the sequences of each optimizer update, and what to record about it."""

    updates: list[Update]
    objective: Objective
    metrics: dict[str, Any] = field(default_factory=dict)
    episodes: list[dict[str, Any]] = field(default_factory=list)
    ledger: list[dict[str, Any]] = field(default_factory=list)
    groups: list[RolloutGroup] = field(default_factory=list)
    """If the episodes are in the object store. `episodes` then has only the start of each one's line, in this order."""
    on_trained: Callable[[dict[str, Any]], None] | None = None
    """Gets the step's metrics, before its weights are published."""

    def drop(self, reason: str) -> None:
        for line in self.ledger:
            line.update(outcome="dropped", reason=line["reason"] or reason)
        for episode in self.episodes:
            episode["dropped"] = episode["dropped"] or reason


class BatchSource(Protocol):
    """Where the loop's batches come from. Its state is part of each checkpoint."""

    samples: bool
    """Whether it needs each version on the engines. Otherwise they get only those that are evaluated."""

    async def wait(self) -> None:
        """Returns when a batch can be taken. Cancelling it loses nothing."""

    async def take(self, step: int) -> Batch:
        """The batch to train after `step` completed steps."""

    def queues(self) -> dict[str, int]:
        """How many groups are `running` and `ready`, if it has such queues."""

    def state(self) -> dict[str, Any]:
        """As JSON."""

    async def halt(self) -> None:
        """Gives up its work in progress, before a `restore`."""

    def restore(self, state: dict[str, Any] | None, step: int, passed_over: Mapping[Draw, str]) -> None:
        """Goes back to a checkpoint's state, or to the start. Each draw of `passed_over` is dropped when it comes."""


@runtime_checkable
class SavesFiles(Protocol):
    """A source whose `state` refers to more than JSON should hold, which goes into files of the checkpoint."""

    async def save(self, state: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Writes the files, beside training. Returns the state as JSON."""

    async def load(self, saved: dict[str, Any], folder: Path) -> dict[str, Any]:
        """The state for `restore`."""


def learner_metrics(results: list[dict[str, float]]) -> dict[str, Any]:
    """Means over a step's updates. They are null if it had nothing to train."""
    metrics: dict[str, Any] = dict.fromkeys(("loss", "grad_norm", "logprob_gap", "entropy"))
    sums: Counter[str] = Counter()
    for result in results:
        sums.update(result)
    tokens, nodes = sums.pop("tokens", 0), sums.pop("nodes", 0)
    routes, differing = sums.pop("routes", 0), sums.pop("differing_routes", 0)
    if routes:
        metrics["routing_mismatch"] = differing / routes
    metrics |= {
        name: total / (len(results) if name in ("loss", "grad_norm") else tokens) for name, total in sums.items()
    }
    for name in ("logprob_gap", "drift"):
        if results and name in results[0]:  # Later updates have moved away from the sampled weights.
            metrics[name] = results[0][name] / results[0]["tokens"]
    if own := [name for name in metrics if name.startswith(OWN_METRIC)]:
        metrics["loss_metrics"] = {name.removeprefix(OWN_METRIC): metrics.pop(name) for name in own}
    return metrics | {"updates": len(results), "trained_tokens": tokens, "learner_tokens": nodes}
