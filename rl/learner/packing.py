"""Dividing a batch into micro-batches by token budget, evenly over ranks."""

import bisect

from rl.core.sequences import Sequence
from rl.learner.tree import common_prefix, count_nodes, sort_key


def pack(sequences: list[Sequence], budget: int, ranks: int = 1, share: bool = True) -> list[list[list[int]]]:
    """Indices into `sequences`, by rank and micro-batch. The budget counts tree nodes.

    Ranks get equally many micro-batches, some of them empty, because each pass is a collective. A
    sequence over the budget goes alone.
    """
    order = sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index].paths[0]))
    if share:
        alone = [count_nodes(sequences[index].paths) for index in order]
        firsts = [sequences[index].paths[0].ids[:-1] for index in order]
        shared = [0, *map(common_prefix, firsts, firsts[1:])]
    else:
        alone = [sum(len(path.ids) - 1 for path in sequences[index].paths) for index in order]
        shared = [0] * len(order)

    def fill(limit: int) -> list[list[int]]:
        bins: list[list[int]] = []
        used = 0
        for position, index in enumerate(order):
            used += alone[position] - shared[position]
            if not bins or used > limit:
                bins.append([])
                used = alone[position]
            bins[-1].append(index)
        return bins

    rounds = max(1, -(-len(fill(budget)) // ranks))
    # The lowest limit that needs no more rounds gives the most even micro-batches.
    even = bisect.bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= rounds * ranks)
    bins = fill(even)
    bins += [[] for _ in range(rounds * ranks - len(bins))]
    return [bins[rank::ranks] for rank in range(ranks)]
