"""Prefix trees: each distinct prefix of a set of sequences is one node, and is computed once."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rl.core.sequences import Path


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order, so node `j` is an ancestor of `i` exactly if `j < i < ends[j]`."""

    ids: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    predictors: np.ndarray
    """For each target, in the order of the paths, the node whose output predicts it."""
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differ = np.flatnonzero(a[:length] != b[:length])
    return int(differ[0]) if len(differ) else length


def sort_key(path: Path) -> bytes:
    """Sorting by this puts paths that share a prefix side by side."""
    return path.ids[:-1].tobytes()


def count_nodes(paths: Iterable[Path], share: bool = True) -> int:
    count, previous = 0, np.empty(0, np.int32)
    for path in sorted(paths, key=sort_key):
        count += len(path.ids) - 1 - (common_prefix(previous, path.ids[:-1]) if share else 0)
        previous = path.ids[:-1]
    return count


def build_tree(paths: list[Path], share: bool = True) -> Tree:
    """A path's last token predicts nothing, so it gets no node. Without `share`, each path stands alone."""
    capacity = count_nodes(paths, share)
    ids, positions, ends = (np.empty(capacity, np.int64) for _ in range(3))
    predictors: dict[int, np.ndarray] = {}
    size, nodes = 0, np.empty(0, np.int64)
    for index in sorted(range(len(paths)), key=lambda index: sort_key(paths[index])):
        inputs = paths[index].ids[:-1]
        shared = common_prefix(ids[nodes], inputs) if share else 0
        new = np.arange(size, size + len(inputs) - shared)
        ids[new], positions[new] = inputs[shared:], np.arange(shared, len(inputs))
        size += len(new)
        nodes = np.concatenate([nodes[:shared], new])
        ends[nodes] = size
        predictors[index] = nodes[paths[index].targets - 1]
    return Tree(
        ids,
        positions,
        ends,
        np.concatenate([predictors[index] for index in range(len(paths))]),
        np.concatenate([path.ids[path.targets] for path in paths]).astype(np.int64),
    )
