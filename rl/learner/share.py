"""A rank's work on its replica's share of a batch, which it loads from the object store."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rl.core.sequences import Sequence
from rl.core.stored_sequences import Moments, StoredSequence, load_sequences
from rl.learner.step import Outputs, Share

Derive = Callable[[Sequence, Outputs], Outputs]
"""From a sequence and the model's outputs for it, the fields to add. It is pickled to the rank."""
Figures = dict[str, Moments]


def load_share(sequences: list[StoredSequence], values: Mapping[int, Any]) -> Share:
    return Share(load_sequences(sequences, values))


def derive_fields(share: Share, scored: list[Outputs], derives: list[Derive]) -> tuple[Outputs, list[Figures]]:
    """Each new field for all the sequences, end to end. And for the driver, each sequence's figures about them."""
    derived = [derive(sequence, outputs) for derive, sequence, outputs in zip(derives, share, scored, strict=True)]
    names = derived[0] if derived else ()
    columns = {name: np.concatenate([fields[name] for fields in derived], dtype=np.float32) for name in names}
    return columns, [{name: Moments.of(np.asarray(values)) for name, values in fields.items()} for fields in derived]
