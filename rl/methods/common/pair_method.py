"""The base of methods that train on pairs of a chosen and a rejected reply."""

from typing import Any, Literal

import numpy as np

from rl.core.sequences import Sequence
from rl.methods.base import Substage
from rl.methods.common.comparisons import pair_of
from rl.methods.common.encoder import RowEncoder
from rl.methods.common.row_method import C, Row, RowMethod
from rl.methods.rejection_sampling import sample_first
from rl.trainer.prepared import Example

_TIE = 1e-3  # A margin below this is rounding.


def won(margin: float) -> float:
    """The correctness of a pair, from the chosen reply's lead."""
    return 0.5 if abs(margin) < _TIE else float(margin > 0)


class PairMethod(RowMethod[C]):
    """A pair is one sequence of two branches. Without `train`, a stage before it samples the pairs."""

    takes = {"train": "pairs"}
    normalise: Literal["tokens", "sequences"] = "sequences"

    @classmethod
    def expand(cls, name: str, keys: dict[str, Any]) -> list[Substage]:
        if "train" in keys:
            return [Substage(name, keys)]
        return sample_first(name, keys, f"{name}-pairs")

    def encode_pair(self, place: str, row: Row, encoder: RowEncoder) -> Sequence:
        raise NotImplementedError

    def read(self, place: str, row: Row, encoder: RowEncoder) -> Example | None:
        prompt, chosen, rejected = pair_of(place, row)
        if chosen == rejected:
            return None
        about = {"prompt": prompt, "completion": str([chosen, rejected])}
        longer = int(np.sign(len(str(chosen)) - len(str(rejected))))
        pair = self.encode_pair(place, row, encoder)
        # A reward model never sees reasoning, so replies that differ only in that are equal too.
        is_same = len(pair.paths) == 2 and np.array_equal(pair.paths[0].ids, pair.paths[1].ids)
        return None if is_same else Example(pair, about, longer)

    def baselines(self, train: list[Example], held_out: list[Example]) -> dict[str, list[float]]:
        way = 1 if sum(example.length for example in train) >= 0 else -1
        by_length = [(1 + way * example.length) / 2 for example in held_out]
        return {"length only": by_length, **super().baselines(train, held_out)}
