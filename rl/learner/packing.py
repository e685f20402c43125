"""Dividing a batch into micro-batches by token budget, evenly over ranks."""

import bisect

from rl.core.sequences import Sequence
from rl.learner.tree import common_prefix, count_nodes, node_keys, sort_key


def _longest(sequence: Sequence) -> int:
    return max(len(path.ids) for path in sequence.paths) - 1


def pack(
    sequences: list[Sequence], budget: int, ranks: int = 1, share: bool = True, min_rounds: int = 1
) -> list[list[list[int]]]:
    """Indices into `sequences`, by rank and micro-batch. The budget counts tree nodes, or else padded rows.

    Ranks get equally many micro-batches, and at least `min_rounds`, because each pass is a collective. Some may be
    empty. A sequence over the budget goes alone.
    """
    order = sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index].paths[0]))
    if share:
        firsts = [node_keys(sequences[index].paths[0]) for index in order]
        shared = [0, *map(common_prefix, firsts, firsts[1:])]
        alone = [count_nodes(sequences[index].paths) for index in order]
    else:  # Plain sequences are padded to the longest, so those of like length go together.
        order.sort(key=lambda index: -_longest(sequences[index]))
        alone = [len(sequences[index].paths) * _longest(sequences[index]) for index in order]

    def added(position: int, first: int) -> int:
        """What a sequence adds to a micro-batch that begins with the sequence `first`."""
        if share:
            return alone[position] - shared[position]
        return len(sequences[order[position]].paths) * _longest(sequences[first])

    def fill(limit: int) -> list[list[int]]:
        bins: list[list[int]] = []
        used = 0
        for position, index in enumerate(order):
            used += added(position, bins[-1][0]) if bins else 0
            if not bins or used > limit:
                bins.append([])
                used = alone[position]
            bins[-1].append(index)
        return bins

    rounds = max(min_rounds, -(-len(fill(budget)) // ranks))
    # The lowest limit that needs no more rounds gives the most even micro-batches.
    even = bisect.bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= rounds * ranks)
    bins = fill(even)
    bins += [[] for _ in range(rounds * ranks - len(bins))]
    return [bins[rank::ranks] for rank in range(ranks)]
