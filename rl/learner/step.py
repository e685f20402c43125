"""The one training step. It needs only torch: the caller supplies `backward`, and steps the optimizer."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl.core.sequences import Path, Sequence

Forward = Callable[..., dict[str, Tensor]]

# What a rank with nothing to do runs, so that it still takes part in the collectives.
_IDLE = [Path(np.zeros(2, np.int32), np.ones(1, np.int32))]


class Objective(Protocol):
    @property
    def temperature(self) -> float: ...

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, Mapping[str, Tensor]]:
        """The loss of these sequences, already weighted for the whole batch, and per-token statistics.

        `tokens` holds the model's outputs, the sequences' fields and `mask`, each [sequences, tokens].
        """


def accumulate(
    forward: Forward,
    micro_batches: list[list[Sequence]],
    objective: Objective,
    backward: Callable[[Tensor, bool], None],
) -> dict[str, float]:
    """Runs each micro-batch, and calls `backward(loss, is_last)`. Returns sums, to be added over ranks."""
    sums: Counter[str] = Counter()
    for index, sequences in enumerate(micro_batches):
        outputs = forward([path for s in sequences for path in s.paths] or _IDLE, objective.temperature)
        nodes = outputs.pop("nodes")
        if sequences:
            tokens = padded(sequences, outputs)
            loss, statistics = objective(tokens)
            totals = {name: values.detach()[tokens["mask"]].sum() for name, values in statistics.items()}
            totals |= {"loss": loss.detach(), "tokens": tokens["mask"].sum(), "nodes": nodes}
            sums.update({name: total.item() for name, total in totals.items()})
        else:
            loss = 0 * torch.cat(list(outputs.values())).sum()
        backward(loss, index == len(micro_batches) - 1)
    return dict(sums)


def padded(sequences: list[Sequence], outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Flat outputs and the sequences' fields, as [sequences, tokens]."""
    device, lengths = outputs["logprobs"].device, [len(sequence) for sequence in sequences]
    mask = pad_sequence([torch.ones(length, dtype=torch.bool) for length in lengths], batch_first=True).to(device)
    flat = {
        name: torch.from_numpy(np.concatenate([sequence.fields[name] for sequence in sequences])).to(device)
        for name in sequences[0].fields
    }
    tokens = {name: v.new_zeros(mask.shape).masked_scatter(mask, v) for name, v in {**flat, **outputs}.items()}
    return tokens | {"mask": mask}
