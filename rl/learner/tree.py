"""Prefix trees: each distinct prefix of a set of sequences is one node, and is computed once."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rl.core.sequences import Path


class Predictions(NamedTuple):
    """The distinct pairs of a node and a token that it must score, sorted by node."""

    nodes: np.ndarray
    """The nodes that predict anything, each once."""
    rows: np.ndarray
    """For each pair, its node's place in `nodes`."""
    tokens: np.ndarray
    of_target: np.ndarray
    """For each of the tree's targets, its pair."""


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

    @functools.cached_property
    def predictions(self) -> Predictions:
        pairs, of_target = np.unique(self.predictors << 32 | self.targets, return_inverse=True)
        nodes, rows = np.unique(pairs >> 32, return_inverse=True)
        return Predictions(nodes, rows, pairs & 0xFFFFFFFF, of_target)

    @property
    def branches(self) -> bool:
        """Whether any node has two children. If none has, the tree is plain sequences, end to end."""
        continues = self.positions[1:] == self.positions[:-1] + 1
        return not (continues | (self.positions[1:] == 0)).all()

    @property
    def bounds(self) -> np.ndarray:
        """Where the nodes under each root begin, and where the last ones end."""
        return np.append(np.flatnonzero(self.positions == 0), len(self))

    @functools.cached_property
    def paths(self) -> list[np.ndarray]:
        """For each leaf, the nodes from its root to it."""
        leaves = np.flatnonzero(self.ends == np.arange(1, len(self) + 1))
        paths, path, first = [], np.empty(0, np.int64), 0
        for leaf in leaves:
            # The node after a leaf branches off that leaf's path, at its own position.
            path = np.append(path[: self.positions[first]], np.arange(first, leaf + 1))
            paths.append(path)
            first = leaf + 1
        return paths

    def padded(self, size: int) -> "Tree":
        """With one more sequence, which nothing sees and which predicts nothing."""
        extra = size - len(self)
        return replace(
            self,
            ids=np.pad(self.ids, (0, extra)),
            positions=np.append(self.positions, np.arange(extra)),
            ends=np.append(self.ends, np.full(extra, size)),
        )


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
