"""Routes: the experts that a mixture chose, as arrays of [positions, expert layers, top_k]."""

from collections.abc import Iterable

import numpy as np


def route_dtype(experts: int) -> np.dtype:
    """The narrowest that holds every expert's number, since routes outweigh all else in an episode."""
    return np.min_scalar_type(experts - 1)


def joined(parts: Iterable[np.ndarray | None]) -> np.ndarray | None:
    """Consecutive runs of positions as one array, or None if there are none."""
    present = [part for part in parts if part is not None and len(part)]
    return np.concatenate(present) if present else None
