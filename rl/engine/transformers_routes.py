"""Recording routes in the transformers backend."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.engine.routes import route_dtype
from rl.models.routers import Routers


class RouteRecorder:
    """Keeps the choices of a model's last forward pass."""

    def __init__(self, model: Any) -> None:
        routers = Routers.of(model.config)
        routers.intercept(model, self._note)
        self._dtype = route_dtype(routers.experts)
        self._chosen: dict[int, Tensor] = {}

    def _note(self, layer: int, chosen: Tensor) -> Tensor:
        self._chosen[layer] = chosen
        return chosen

    def take(self, rows: int) -> np.ndarray:
        """For a batch of this many rows: [rows, positions, expert layers, top_k]."""
        chosen = torch.stack([self._chosen.pop(layer) for layer in sorted(self._chosen)], dim=1)
        return chosen.unflatten(0, (rows, -1)).cpu().numpy().astype(self._dtype)
