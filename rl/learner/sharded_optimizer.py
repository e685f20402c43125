"""Running the recipe's optimizer on float32 weights that ZeRO has flattened and divided among the ranks.

DeepSpeed steps a `Dispatch`, and never sees the real optimizers. So those can keep their state for each tensor by
itself, which lets any ranks load it, and a role without a rate is not stepped at all.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rl.learner.optimizer_plugin import OptimizerPlugin, Stepper
from rl.learner.optimizer_state import Holding
from rl.learner.optimizer_trial import Profile, require_no_offload
from rl.learner.shards import Shard
from rl.learner.whole_tensors import WholeTensors


class Dispatch(torch.optim.Optimizer):
    """What DeepSpeed takes for the optimizer. It passes each step on."""

    def __init__(self, groups: list[dict[str, Any]], plugin: OptimizerPlugin, profile: Profile) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.rates: Mapping[str, float] = {}
        """For the next step, by role."""
        self.profile, self._plugin = profile, plugin
        self._shards: list[Shard] = []
        self._parts: dict[int, list[FlatShards | WholeTensors]] = {}

    def attach(self, shards: list[Shard]) -> None:
        """Once DeepSpeed has divided the weights. A collective."""
        self._shards = shards
        self.reset()

    def reset(self) -> None:
        """Makes new optimizers, which start from the weights as they are now. A collective."""
        alike: dict[tuple[int, bool], list[Shard]] = {}
        for shard in self._shards:
            alike.setdefault((id(shard.partition), shard.hidden), []).append(shard)
        self._parts = {}
        for (partition, _), shards in alike.items():
            self._parts.setdefault(partition, []).append(self._part_for(shards))

    def _part_for(self, shards: list[Shard]) -> "FlatShards | WholeTensors":
        first = shards[0]
        if (self.profile.hidden if first.hidden else self.profile.others).is_elementwise:
            # A plugin may group tensors by their shapes, so it gets stand-ins that have those, but no memory.
            stand_ins = {shard.name: first.flat.new_zeros(()).expand(shard.shape) for shard in shards}
            stepper = self._plugin.build(stand_ins, first.role, first.hidden)
            if stepper.claims_elementwise:  # It may choose otherwise for these tensors than for the trial's.
                return FlatShards(stepper, shards)
        require_no_offload(self._plugin.config)
        return WholeTensors(self._plugin, shards)

    def step(self, closure: Any = None) -> Any:
        """DeepSpeed calls this for all its partitions at once, or for each in turn, and then hides the others."""
        for group in self.param_groups:
            if group["params"] and group["role"] in self.rates:
                for part in self._parts[id(group["params"][0])]:
                    part.step(self.rates[group["role"]])

    def holdings(self) -> list[Holding]:
        """The tensors for which this rank has state, or will have, in the model's order."""
        parts = itertools.chain.from_iterable(self._parts.values())
        held = {holding.name: holding for part in parts for holding in part.holdings()}
        return [held[shard.name] for shard in self._shards if shard.name in held]


class FlatShards:
    """An elementwise optimizer, with which each rank steps its own shards where they lie."""

    def __init__(self, stepper: Stepper, shards: list[Shard]) -> None:
        self._stepper, self._shards = stepper, [shard for shard in shards if shard.span]
        stepper.keep_only({shard.name for shard in self._shards})

    def step(self, rate: float) -> None:
        if self._shards:
            self._stepper.step(rate, {shard.name: (shard.weights(), shard.gradient()) for shard in self._shards})

    def holdings(self) -> Iterator[Holding]:
        return (Holding(self._stepper, shard.name, shard.shape, shard.span, shard.own) for shard in self._shards)
