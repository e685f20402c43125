"""The elements in which two versions of some bytes differ. It works on bits, so NaN and signed zero survive."""

import functools

import numpy as np
import torch

_SAMPLE_STRIDE = 61  # A prime, so that the sample follows no row or column.
_MAX_CHANGED = 0.25  # Beyond this share of the elements, coding costs more time than it saves.
_GAP_BYTES = 4


def find(old: memoryview, new: memoryview, width: int, device: str = "cpu") -> np.ndarray | None:
    """Gaps between changed elements of `width` bytes, and their signed steps. None if too many have changed.

    The result has a row for each byte of those two numbers, because most high bytes are zero, and each row then
    compresses by its own statistics.
    """
    before, after = (np.frombuffer(data, f"<i{width}") for data in (old, new))
    if (before[::_SAMPLE_STRIDE] != after[::_SAMPLE_STRIDE]).mean() > _MAX_CHANGED:
        return None
    try:
        changed, steps = _on_host(before, after) if device == "cpu" else _on_device(before, after, device)
    except torch.OutOfMemoryError:  # Training is at its peak. The host gives the same result.
        changed, steps = _on_host(before, after)
    gaps = np.diff(changed, prepend=0).astype(f"<u{_GAP_BYTES}")
    zigzag = (steps << 1) ^ (steps >> (8 * width - 1))  # Small steps of either sign become small numbers.
    return np.concatenate([column.view(np.uint8).reshape(-1, column.itemsize).T for column in (gaps, zigzag)])


def _on_host(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    changed = np.flatnonzero(before != after)
    return changed, after[changed] - before[changed]


def _on_device(before: np.ndarray, after: np.ndarray, device: str) -> tuple[np.ndarray, np.ndarray]:
    old, new = torch.from_numpy(before), torch.from_numpy(after)
    with torch.cuda.stream(_side_stream() if device == "cuda" else None):
        steps = new.to(device) - old.to(device)
        changed = steps.nonzero().squeeze(1)
        return changed.int().cpu().numpy(), steps[changed].cpu().numpy()


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """So that it does not queue behind training, whose streams come from torch's pool of ordinary priority."""
    return torch.cuda.Stream(priority=-1)


def apply(memory: memoryview, planes: bytes, width: int) -> None:
    """In place. Raises `ValueError` if `find` could not have given `planes` for this memory."""
    rows = np.frombuffer(planes, np.uint8).reshape(_GAP_BYTES + width, -1).T
    gaps = np.ascontiguousarray(rows[:, :_GAP_BYTES]).view(f"<u{_GAP_BYTES}")[:, 0]
    zigzag = np.ascontiguousarray(rows[:, _GAP_BYTES:]).view(f"<u{width}")[:, 0]
    values, changed = np.frombuffer(memory, f"<u{width}"), np.cumsum(gaps, dtype=np.int64)
    if len(changed) and changed[-1] >= len(values):
        raise ValueError("the delta reaches past its chunk")
    values[changed] += (zigzag >> 1) ^ -(zigzag & 1)


def most_bytes(size: int, width: int) -> int:
    """Of the changes to `size` bytes."""
    return size // width * (_GAP_BYTES + width)
