"""Prefix trees: each distinct prefix of a set of sequences is one node, and is computed once."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rl.core.kept_sets import KeptSets
from rl.core.sequences import Path

NO_ROUTE = -1
"""In place of the experts of a node that no engine has routed."""


class Predictions(NamedTuple):
    """The distinct pairs of a node and a token that it must score, sorted by node."""

    nodes: np.ndarray
    """The nodes that predict anything: a row of logits each, or one for each set that their targets were drawn from."""
    rows: np.ndarray
    """For each pair, its node's place in `nodes`."""
    tokens: np.ndarray
    of_target: np.ndarray
    """For each of the tree's targets, its pair."""
    kept: list[np.ndarray] | None = None
    """For each of `nodes`, its kept set, if any has one. An empty set stands for the whole vocabulary."""


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order, so node `j` is an ancestor of `i` exactly if `j < i < ends[j]`."""

    ids: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    predictors: np.ndarray
    """For each target, in the order of the paths, the node whose output predicts it."""
    targets: np.ndarray
    routes: np.ndarray | None = None
    """The experts that the engine chose, [nodes, expert layers, top_k], if any path tells them."""
    kept: list[np.ndarray] | None = None
    """For each target, its kept set, if any has one."""

    def __len__(self) -> int:
        return len(self.ids)

    @functools.cached_property
    def predictions(self) -> Predictions:
        if self.kept is not None:
            return self._truncated_predictions(self.kept)
        pairs, of_target = np.unique(self.predictors << 32 | self.targets, return_inverse=True)
        nodes, rows = np.unique(pairs >> 32, return_inverse=True)
        return Predictions(nodes, rows, pairs & 0xFFFFFFFF, of_target)

    def _truncated_predictions(self, kept: list[np.ndarray]) -> Predictions:
        """Targets of one node may have been drawn from different sets, as when different versions sampled them."""
        variants, numbers = np.zeros(len(kept), np.int64), dict[bytes, int]()
        shares_its_node = np.bincount(self.predictors)[self.predictors] > 1
        for target in np.flatnonzero(shares_its_node).tolist():
            variants[target] = numbers.setdefault(kept[target].tobytes(), len(numbers))
        keys, firsts, rows = np.unique(self.predictors << 32 | variants, return_index=True, return_inverse=True)
        pairs, of_target = np.unique(rows << 32 | self.targets, return_inverse=True)
        sets = [kept[target] for target in firsts.tolist()]
        return Predictions(keys >> 32, pairs >> 32, pairs & 0xFFFFFFFF, of_target, sets)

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
        extra, routes = size - len(self), self.routes
        if routes is not None:
            routes = np.pad(routes, ((0, extra), (0, 0), (0, 0)), constant_values=NO_ROUTE)
        return replace(
            self,
            ids=np.pad(self.ids, (0, extra)),
            positions=np.append(self.positions, np.arange(extra)),
            ends=np.append(self.ends, np.full(extra, size)),
            routes=routes,
        )

    def routes_of(self, rows: slice | np.ndarray) -> np.ndarray | None:
        """Those of a run of nodes. Given a mask of padded rows instead, one for each of its places."""
        if self.routes is None:
            return None
        if isinstance(rows, slice):
            return self.routes[rows]
        routes = np.full((rows.size, *self.routes.shape[1:]), NO_ROUTE, self.routes.dtype)
        routes[rows.ravel()] = self.routes
        return routes


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differ = np.flatnonzero(a[:length] != b[:length])
    return int(differ[0]) if len(differ) else length


def node_keys(path: Path) -> np.ndarray:
    """What two paths must agree on, up to a node, to share it: the token, and a hash of its experts.

    If one path's experts stood in for another's, the gradient would depend on which paths share a micro-batch.
    """
    inputs = path.ids[:-1].astype(np.int64)
    if path.routes is None:
        return inputs
    data = np.ascontiguousarray(path.routes).reshape(len(inputs), -1).view(np.uint8)
    words = np.pad(data, ((0, 0), (0, -data.shape[1] % 4))).view(np.uint32)
    hashes = (words @ _hash_factors(words.shape[1])).view(np.int64)
    return (hashes >> 32 | 1) << 32 | inputs  # Never 0 above the token, which stands for no experts.


@functools.cache
def _hash_factors(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1 << 64, size=count, dtype=np.uint64)


def sort_key(path: Path) -> bytes:
    """Sorting by this puts paths that share a prefix side by side."""
    return node_keys(path).tobytes()


def count_nodes(paths: Iterable[Path], share: bool = True) -> int:
    return _count_distinct(map(node_keys, paths), share)


def _count_distinct(keys_by_path: Iterable[np.ndarray], share: bool) -> int:
    count, previous = 0, np.empty(0, np.int64)
    for keys in sorted(keys_by_path, key=np.ndarray.tobytes):
        count += len(keys) - (common_prefix(previous, keys) if share else 0)
        previous = keys
    return count


def build_tree(paths: list[Path], share: bool = True) -> Tree:
    """A path's last token predicts nothing, so it gets no node. Without `share`, each path stands alone."""
    keys = [node_keys(path) for path in paths]
    capacity = _count_distinct(keys, share)
    routes = _empty_routes(paths, capacity)
    ids, positions, ends = (np.empty(capacity, np.int64) for _ in range(3))
    predictors: dict[int, np.ndarray] = {}
    size, nodes, previous = 0, np.empty(0, np.int64), np.empty(0, np.int64)
    for index in sorted(range(len(paths)), key=lambda index: keys[index].tobytes()):
        path, inputs = paths[index], paths[index].ids[:-1]
        shared = common_prefix(previous, keys[index]) if share else 0
        new = np.arange(size, size + len(inputs) - shared)
        ids[new], positions[new] = inputs[shared:], np.arange(shared, len(inputs))
        if routes is not None and path.routes is not None:
            routes[new] = path.routes[shared:]
        size, previous = size + len(new), keys[index]
        nodes = np.concatenate([nodes[:shared], new])
        ends[nodes] = size
        predictors[index] = nodes[path.targets - 1]
    return Tree(
        ids,
        positions,
        ends,
        np.concatenate([predictors[index] for index in range(len(paths))]),
        np.concatenate([path.ids[path.targets] for path in paths]).astype(np.int64),
        routes,
        _kept_sets(paths),
    )


def _kept_sets(paths: list[Path]) -> list[np.ndarray] | None:
    if not any(path.kept for path in paths):
        return None
    sets = []
    for path in paths:
        kept = path.kept or KeptSets.untruncated(len(path.targets))
        if len(kept.sizes) != len(path.targets):
            raise ValueError(f"A path has {len(path.targets)} targets, but {len(kept.sizes)} kept sets.")
        ids, cuts = np.asarray(kept.ids, np.int32), itertools.accumulate(kept.sizes, initial=0)
        sets += [ids[start:end] for start, end in itertools.pairwise(cuts)]
    return sets


def _empty_routes(paths: list[Path], nodes: int) -> np.ndarray | None:
    shapes = [path.routes.shape[1:] for path in paths if path.routes is not None]
    return np.full((nodes, *shapes[0]), NO_ROUTE, np.int16) if shapes else None
