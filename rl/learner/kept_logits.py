"""A softmax over each row's kept set. It reads only the kept logits, so it costs less than one over the vocabulary."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl.learner.transfer import to_device


class KeptLogits(NamedTuple):
    """Where the kept logits of a chunk are, row after row."""

    rows: Tensor
    tokens: Tensor
    offsets: Tensor
    """Where each row's begin in `rows` and `tokens`, and where the last row's end."""
    is_whole: Tensor | None
    """Which rows were sampled from the whole vocabulary, if any was. Those have no entries."""

    @classmethod
    def of(cls, sets: list[np.ndarray], device: torch.device) -> "KeptLogits | None":
        """From each row's set. None if no row was truncated."""
        sizes = np.fromiter(map(len, sets), np.int64, len(sets))
        if not sizes.any():
            return None
        rows = np.repeat(np.arange(len(sets), dtype=np.int32), sizes)
        offsets = np.append(0, sizes.cumsum())
        is_whole = None if sizes.all() else to_device(sizes == 0, device)
        tokens = np.concatenate(sets)
        return cls(to_device(rows, device), to_device(tokens, device), to_device(offsets, device), is_whole)

    def summarise(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """From the kept tokens' scores, each row's log-normaliser and entropy. Those of a whole row mean nothing."""
        top = self._by_row(scores, "max")
        shifted = scores - top[self.rows]
        weights = shifted.exp()
        total = self._by_row(weights, "sum")
        return top + total.log(), total.log() - self._by_row(weights * shifted, "sum") / total

    def _by_row(self, values: Tensor, reduction: str) -> Tensor:
        # index_add would sum in no fixed order on a GPU. `unsafe` skips checks that the host would have to wait for.
        return torch.segment_reduce(values, reduction, offsets=self.offsets, unsafe=True)
