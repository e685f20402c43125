"""Routing replay: sending each token to the experts that the engine chose for it.

Rounding and newer weights tip close choices the other way, and a token that meets other experts than it was sampled
with gets a very different probability.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.core.sequences import Sequence
from rl.learner.transfer import to_device
from rl.learner.tree import NO_ROUTE
from rl.models.routers import Routers


class Replay:
    """Overrides the choices of one model's routers, once it is attached, and counts those that it changes."""

    def __init__(self) -> None:
        self._routers: Routers | None = None
        self._routes: Tensor | None = None
        self._is_counting = False
        self._counts: Tensor | None = None

    def attach(self, model: Any) -> None:
        self._routers = Routers.of(model.config)
        self._routers.intercept(model, self._choose)

    @contextmanager
    def following(self, routes: np.ndarray | None, device: torch.device) -> Iterator[None]:
        """Around a forward pass, with a route for each row that the layers see. A row of `NO_ROUTE` routes itself.

        The routes stay in force until the next pass, since activation checkpointing runs the routers again in the
        backward pass. So that must come before the next forward pass.
        """
        self._routes = None
        if self._routers and routes is not None:
            expected = len(self._routers.names), self._routers.top_k
            if routes.shape[1:] != expected:
                raise ValueError(f"The routes are of {routes.shape[1:]} layers and experts, and the model {expected}.")
            self._routes = to_device(routes, device)
        self._is_counting = torch.is_grad_enabled()  # A pass that only scores would count its tokens twice.
        try:
            yield
        finally:
            self._is_counting = False

    def _choose(self, layer: int, own: Tensor) -> Tensor:
        if self._routes is None:
            return own
        recorded = self._routes[:, layer].long()
        is_known = recorded[:, :1] != NO_ROUTE
        chosen = torch.where(is_known, recorded, own)
        if self._is_counting:
            is_kept = (chosen[:, :, None] == own[:, None, :]).any(dim=2).all(dim=1)
            counts = torch.stack([is_known.sum(), (~is_kept).sum()])
            self._counts = counts if self._counts is None else self._counts + counts
        return chosen

    def take_counts(self, device: torch.device, group: Any = None) -> dict[str, float]:
        """Since the last call: the choices replayed, one for each node and layer, and those that would have differed.

        Ranks that share their sequences all call this with their process group, and each gets the sum.
        """
        if not self._routers:
            return {}
        counts = torch.zeros(2, dtype=torch.int64, device=device) if self._counts is None else self._counts
        self._counts = None
        if group is not None:
            torch.distributed.all_reduce(counts, group=group)
        replayed, differing = counts.tolist()
        return {"routes": replayed, "differing_routes": differing}


def without_routes(sequences: list[Sequence]) -> list[Sequence]:
    """For a reference or a teacher, which is another model than the one that sampled, and so routes for itself."""
    return [
        dataclasses.replace(sequence, paths=[dataclasses.replace(path, routes=None) for path in sequence.paths])
        for sequence in sequences
    ]
