"""Sequence parallelism: several ranks share one prefix tree, so that no context has to fit one GPU.

Outside attention each rank has a slice of the nodes. Inside it each has all the nodes and a slice of the heads, so the
tree's masks and kernels work unchanged. An all-to-all on each side turns one division into the other.
"""

import datetime
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from rl.learner.tree import Predictions


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that share each micro-batch, and this one's place among them. By default a rank is alone."""

    index: int = 0
    size: int = 1
    process_group: Any = None

    @classmethod
    @functools.cache
    def join(cls, size: int, timeout_s: float) -> "SequenceGroup":
        """Neighbouring ranks form a group, since they are the likeliest to share a node. All ranks must call this."""
        if size == 1:
            return cls()
        process_group, _ = distributed.new_subgroups(size, timeout=datetime.timedelta(seconds=timeout_s))
        return cls(distributed.get_rank() % size, size, process_group)

    def share(self, count: int) -> slice:
        """This rank's part of `count` nodes or heads, which the group must divide evenly."""
        each = count // self.size
        return slice(self.index * each, (self.index + 1) * each)

    def split_heads(self, tensor: Tensor) -> Tensor:
        """From [1, heads, own nodes, size] to [1, own heads, nodes, size]."""
        if self.size == 1:
            return tensor
        # With too few key heads to go round, each goes to all the ranks whose query heads read it.
        copies = self.size // math.gcd(self.size, tensor.shape[1])
        if copies > 1:
            tensor = tensor.repeat_interleave(copies, dim=1)
        by_receiver = tensor.squeeze(0).unflatten(0, (self.size, -1)).transpose(1, 2)
        by_sender = _AllToAll.apply(by_receiver, None, None, self.process_group)
        return by_sender.flatten(0, 1).transpose(0, 1).unsqueeze(0)

    def split_nodes(self, tensor: Tensor) -> Tensor:
        """From [1, own heads, nodes, size] back to [1, heads, own nodes, size]."""
        if self.size == 1:
            return tensor
        by_receiver = tensor.squeeze(0).transpose(0, 1).unflatten(0, (self.size, -1))
        by_sender = _AllToAll.apply(by_receiver, None, None, self.process_group)
        return by_sender.transpose(0, 1).flatten(1, 2).transpose(0, 1).unsqueeze(0)


class RowShare:
    """One rank's part of the logits.

    Trained tokens are spread unevenly over a tree, since prompts have none. So the hidden states that predict anything
    are dealt out again, and each rank computes equally many rows of logits.
    """

    def __init__(self, predictions: Predictions, group: SequenceGroup) -> None:
        self._group = group
        count = len(predictions.nodes)
        self._each = -(-count // group.size)
        self._total_pairs = len(predictions.rows)
        # The last node fills up the rows, so that no rank has none. Its copies have no target, and so no gradient.
        self._nodes = np.pad(predictions.nodes, (0, self._each * group.size - count), mode="edge")
        self._rows = group.share(len(self._nodes))
        self._pairs = slice(*np.searchsorted(predictions.rows, [self._rows.start, self._rows.stop]).tolist())
        kept = predictions.kept
        if kept is not None:
            kept = (kept + kept[-1:] * (len(self._nodes) - count))[self._rows]
        self.predictions = predictions._replace(
            nodes=self._nodes[self._rows],
            rows=predictions.rows[self._pairs] - self._rows.start,
            tokens=predictions.tokens[self._pairs],
            kept=kept,
        )
        """Those of this rank's rows. `of_target` still counts all pairs."""

    def held(self, nodes: slice) -> np.ndarray:
        """Of the slice of nodes that this rank has computed, those that predict anything."""
        first, last = np.searchsorted(self._nodes, [nodes.start, nodes.stop])
        return self._nodes[first:last] - nodes.start

    def deal(self, hidden: Tensor, nodes: slice) -> Tensor:
        """From the hidden states of `held(nodes)` to those of this rank's rows."""
        size, index = self._group.size, self._group.index
        if size == 1:
            return hidden
        holders = self._nodes // (nodes.stop - nodes.start)
        takers = np.arange(len(self._nodes)) // self._each
        sent = np.bincount(takers[holders == index], minlength=size).tolist()
        received = np.bincount(holders[takers == index], minlength=size).tolist()
        return _AllToAll.apply(hidden, sent, received, self._group.process_group)

    def all_rows(self, values: Tensor) -> Tensor:
        return self._gathered(values, self._rows, len(self._nodes))

    def all_pairs(self, values: Tensor) -> Tensor:
        return self._gathered(values, self._pairs, self._total_pairs)

    def _gathered(self, values: Tensor, own: slice, total: int) -> Tensor:
        if self._group.size == 1:
            return values
        return _Gather.apply(values, own, total, self._group.process_group)


class _AllToAll(torch.autograd.Function):
    """Along the first dimension, in equal parts unless counts are given. The gradient goes the opposite way."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, sent: list[int] | None, received: list[int] | None, group: Any) -> Tensor:
        context.way_back = received, sent, group
        output = tensor.new_empty(len(tensor) if received is None else sum(received), *tensor.shape[1:])
        distributed.all_to_all_single(output, tensor.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *context.way_back), None, None, None


class _Gather(torch.autograd.Function):
    """Gives every rank all the values.

    They all compute the same loss from these, so a rank's own slice of the gradient is already whole. Summing over
    the ranks, as a general all-gather does, would count it once for each.
    """

    @staticmethod
    def forward(context: Any, values: Tensor, own: slice, total: int, group: Any) -> Tensor:
        context.own = own
        whole = values.new_zeros(total)
        whole[own] = values
        distributed.all_reduce(whole, group=group)
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient[context.own], None, None, None


ALONE = SequenceGroup()
