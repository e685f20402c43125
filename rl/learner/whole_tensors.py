"""Running an optimizer that needs whole tensors, such as Muon, on tensors that are divided among the ranks.

Each tensor has one owner, which keeps its state. In a step the owner fetches the weights and the gradient, updates the
tensor, and sends each rank its shard back. So the work and the state are divided too, and a rank has only one fetched
tensor at a time.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from rl.learner.optimizer_plugin import OptimizerPlugin, Stepper
from rl.learner.optimizer_state import Holding
from rl.learner.shards import Shard


@dataclass(frozen=True)
class _Route:
    """Which elements of a tensor travel between its owner and each other rank."""

    shard: Shard
    owner: int
    fetched: dict[int, range]
    returned: dict[int, range]


class WholeTensors:
    """Making one and stepping it are collectives."""

    def __init__(self, plugin: OptimizerPlugin, shards: list[Shard]) -> None:
        self._rank = dist.get_rank()
        self._rounds = _plan(shards)
        self._steppers: dict[Shard, Stepper] = {}
        for routes in self._rounds:  # With the real weights, which an optimizer may copy when it is built.
            for shard, weights in self._fetch(routes, Shard.weights).items():
                self._steppers[shard] = plugin.build({shard.name: weights}, shard.role, shard.hidden)

    def step(self, rate: float) -> None:
        for routes in self._rounds:
            self._step_round(routes, rate)

    def holdings(self) -> Iterator[Holding]:
        return (Holding(stepper, shard.name, shard.shape) for shard, stepper in self._steppers.items())

    def _step_round(self, routes: list[_Route], rate: float) -> None:
        weights, gradients = self._fetch(routes, Shard.weights), self._fetch(routes, _gradient_or_zeros)
        for shard in weights:
            self._steppers[shard].step(rate, {shard.name: (weights[shard], gradients[shard])})
        self._send_back(routes, weights)

    def _fetch(self, routes: list[_Route], values_of: Callable[[Shard], Tensor]) -> dict[Shard, Tensor]:
        """The whole tensor that this rank owns in the round, if any. One that it holds in full is not copied."""
        owned, transfers = {}, []
        for route in routes:
            shard = route.shard
            if route.owner == self._rank:
                whole = held = values_of(shard)
                if route.fetched:
                    whole = held.new_empty(shard.size)
                    _part(whole, shard.span).copy_(held)
                transfers += [dist.P2POp(dist.irecv, _part(whole, span), rank) for rank, span in route.fetched.items()]
                owned[shard] = whole.view(shard.shape)
            elif span := route.fetched.get(self._rank):
                transfers.append(dist.P2POp(dist.isend, _part(values_of(shard), span, shard.span.start), route.owner))
        _complete(transfers)
        return owned

    def _send_back(self, routes: list[_Route], updated: dict[Shard, Tensor]) -> None:
        transfers = []
        for route in routes:
            shard = route.shard
            if route.owner == self._rank:
                whole = updated[shard].view(-1)
                if route.fetched:
                    shard.weights().copy_(_part(whole, shard.span))
                transfers += [dist.P2POp(dist.isend, _part(whole, span), rank) for rank, span in route.returned.items()]
            elif self._rank in route.returned:
                transfers.append(dist.P2POp(dist.irecv, shard.weights(), route.owner))
        _complete(transfers)


def _plan(shards: list[Shard]) -> list[list[_Route]]:
    """Rounds, in each of which a rank owns at most one tensor. Every rank arrives at the same plan."""
    ranks = dist.get_world_size()
    by_rank = [{shard.name: (shard.span, shard.own) for shard in shards}] * ranks
    if ranks > 1:
        dist.all_gather_object(by_rank, by_rank[0])

    loads = [0] * ranks
    queues: list[list[_Route]] = [[] for _ in range(ranks)]
    # By size, so that the tensors of a round take about equally long.
    for shard in sorted(shards, key=lambda shard: -shard.size):
        holders = {rank: spans[shard.name] for rank, spans in enumerate(by_rank) if spans[shard.name][0]}
        # Only a rank that holds some of it: at stages 1 and 2 most tensors then need not travel.
        owner = min(holders, key=loads.__getitem__)
        at_owner, _ = holders.pop(owner)
        fetched = {rank: own for rank, (_, own) in holders.items() if own and own.start not in at_owner}
        queues[owner].append(_Route(shard, owner, fetched, {rank: span for rank, (span, _) in holders.items()}))
        loads[owner] += shard.size
    return [[route for route in routes if route] for routes in itertools.zip_longest(*queues)]


def _gradient_or_zeros(shard: Shard) -> Tensor:
    """ZeRO gives zeros to a tensor that took no part in the loss, and stage 0 must update it alike."""
    gradient = shard.gradient()
    return torch.zeros_like(shard.weights()) if gradient is None else gradient


def _part(values: Tensor, span: range, first: int = 0) -> Tensor:
    """`first` is the number of the first element of `values`."""
    return values.narrow(0, span.start - first, len(span))


def _complete(transfers: list[dist.P2POp]) -> None:
    """The process group's timeout applies. On GPUs only the stream waits, and the host goes on."""
    for request in dist.batch_isend_irecv(transfers) if transfers else ():
        request.wait()
