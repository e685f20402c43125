"""Tensors that do not come from the learner, but from the untrained model's files."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from rl.core.errors import RunError
from rl.models.files import ModelFiles
from rl.models.loading import empty_decoder, stored_nesting
from rl.models.towers import decoder_config, has_tower, stored_tensors
from rl.weights.adapters import adapted_weights
from rl.weights.naming import persistent_buffers, published_form, streamed_buffers


class StoredDecoder:
    """Reads a text decoder from its files, one tensor at a time."""

    def __init__(self, files: ModelFiles) -> None:
        self.model = empty_decoder(decoder_config(files))
        self._name = files.name
        self._paths = stored_tensors(files.folder())
        self._outer = stored_nesting(files).outer if has_tower(files.config()) else lambda name: name

    def pieces(self, name: str, tensor: Tensor) -> Iterable[tuple[str, Tensor]]:
        """One of the model's tensors as the files hold it. They have experts stacked, as in memory, or one by one."""
        return [(name, tensor)] if self._outer(name) in self._paths else published_form(self.model, [(name, tensor)])

    def read(self, piece: str) -> Tensor:
        stored = self._outer(piece)
        if stored not in self._paths:
            raise RunError(f"{self._name} lacks the tensor {stored}.\nLoad it with transformers, and save it again.")
        with safe_open(self._paths[stored], "pt") as file:
            return file.get_tensor(stored)


def stored_buffers(files: ModelFiles, model: Any) -> Iterator[tuple[str, Tensor]]:
    """The buffers that travel with this model's weights. Training leaves them alone, so no checkpoint has them."""
    buffers = streamed_buffers(model)
    if not buffers:
        return
    stored = StoredDecoder(files)
    for name, buffer in buffers.items():
        ((piece, _),) = stored.pieces(name, buffer)
        yield name, stored.read(piece)


def merged_with_stored(
    files: ModelFiles, adapted: Any, adapter: Iterable[tuple[str, Tensor]], device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """The whole decoder in its published form, with an adapter added in. `adapted` is its skeleton with an adapter.

    Each merge starts from the files, so rounding does not add up over updates.
    """
    factors = {name: tensor.to(device, copy=True) for name, tensor in adapter}
    adapted.load_state_dict(factors, strict=False, assign=True)
    weights, stored = adapted_weights(adapted), StoredDecoder(files)
    for name, empty in (*stored.model.named_parameters(), *persistent_buffers(stored.model).items()):
        is_adapted = name in weights
        for piece, change in stored.pieces(name, weights[name].change() if is_adapted else empty):
            tensor = stored.read(piece)
            if is_adapted:
                tensor = (tensor.to(device).float() + change).to(weights[name].a.dtype)
            yield from published_form(stored.model, [(name, tensor)]) if piece == name else [(piece, tensor)]
