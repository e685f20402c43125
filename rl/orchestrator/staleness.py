"""`max_staleness: auto`: the largest bound at which the drift between sampler and learner stays under a target."""

import math
from typing import Any

_FEWEST = 1  # At 0 nothing would overlap, and no drift could be measured to come back from there.
_MEMORY = 0.7


class StalenessController:
    """Learns how far one step moves the policy, and allows as many steps as fit within `max_drift`.

    A new bound shows in the drift only that many steps later. Steering by the drift itself would therefore
    overshoot, while the distance of one step does not depend on the bound.
    """

    def __init__(self, max_drift: float, ceiling: int) -> None:
        self._max_drift, self._ceiling = max_drift, ceiling
        self.bound = _FEWEST
        self._stride: float | None = None

    def observe(self, drift: float, staleness: float) -> None:
        """Takes a batch's divergence from the learner, and the mean number of steps behind that."""
        if not staleness or not math.isfinite(drift):  # A fresh batch shows only rounding.
            return
        # KL divergence grows with the square of the distance, and momentum keeps steps roughly in line.
        stride = math.sqrt(max(0.0, drift)) / max(1.0, staleness)
        self._stride = stride if self._stride is None else _MEMORY * self._stride + (1 - _MEMORY) * stride
        fitting = math.sqrt(self._max_drift) / max(self._stride, 1e-9)
        # It falls at once but rises by one, since a larger bound starts many groups that cannot be called back.
        self.bound = max(_FEWEST, min(int(fitting), self.bound + 1, self._ceiling))

    def state(self) -> dict[str, Any]:
        return {"bound": self.bound, "stride": self._stride}

    def restore(self, state: dict[str, Any]) -> None:
        self.bound, self._stride = min(state["bound"], self._ceiling), state["stride"]
