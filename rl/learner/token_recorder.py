"""Keeping what the training step's own forward passes computed for each token of chosen sequences."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from rl.core.sequences import Sequence

TokenMetrics = dict[str, np.ndarray]
"""A sequence's `advantages`, `entropy` and `logprobs`, each with a value for each target."""

_OUTPUTS = ("entropy", "logprobs")


class TokenRecorder:
    """Holds the outputs on their device until `read`, so that recording never makes the host wait between passes."""

    def __init__(self, wanted: Mapping[int, Sequence]) -> None:
        """The caller numbers the sequences as it likes. They are known by identity, since two may be equal."""
        self._numbers = {id(sequence): number for number, sequence in wanted.items()}
        self._passes: list[tuple[list[Sequence], dict[str, Tensor]]] = []

    def note(self, sequences: list[Sequence], outputs: Mapping[str, Tensor]) -> None:
        """`outputs` are those of all the sequences' targets, end to end."""
        if any(id(sequence) in self._numbers for sequence in sequences):
            self._passes.append((sequences, {name: outputs[name].detach() for name in _OUTPUTS}))

    def read(self) -> dict[int, TokenMetrics]:
        """By their numbers, the wanted sequences that this rank has run."""
        found = {}
        for sequences, outputs in self._passes:
            cuts = np.cumsum([len(sequence) for sequence in sequences])
            parts = {name: np.split(values.cpu().numpy(), cuts) for name, values in outputs.items()}
            for place, sequence in enumerate(sequences):
                if id(sequence) in self._numbers:
                    own = {name: split[place] for name, split in parts.items()}
                    found[self._numbers[id(sequence)]] = {"advantages": sequence.fields["advantages"], **own}
        return found
