"""Lossless differences between two versions of a chunk. They work on bits, so NaN and signed zero survive."""

import numpy as np
import zstandard

_SAMPLE_STRIDE = 61  # A prime, so that the sample follows no row or column.
_MAX_CHANGED = 0.25  # Beyond this share of the elements, coding costs more time than it saves.


def encode(old: memoryview, new: memoryview, width: int) -> bytes | None:
    """The changed elements of `width` bytes, as gaps and signed steps. None if `new` itself is as cheap."""
    before, after = (np.frombuffer(data, f"<i{width}") for data in (old, new))
    if (before[::_SAMPLE_STRIDE] != after[::_SAMPLE_STRIDE]).mean() > _MAX_CHANGED:
        return None
    changed = np.flatnonzero(before != after)
    steps = after[changed] - before[changed]
    zigzag = (steps << 1) ^ (steps >> (8 * width - 1))
    columns = (np.diff(changed, prepend=0).astype("<u4"), zigzag)
    # Byte by byte, because most high bytes are zero, and each plane has its own statistics.
    planes = [plane.tobytes() for c in columns for plane in c.view(np.uint8).reshape(-1, c.itemsize).T]
    coder = zstandard.ZstdCompressor(level=1).compressobj(sum(map(len, planes)))
    blocks = [coder.compress(plane) + coder.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for plane in planes if plane]
    delta = b"".join(blocks) + coder.flush()
    return delta if len(delta) < len(new) else None


def decode(old: memoryview, delta: bytes, width: int) -> memoryview:
    """A new chunk. Raises `ValueError` if `delta` is not one that `encode` could have made for `old`."""
    values = np.frombuffer(old, f"<u{width}").copy()
    try:
        if not 0 <= zstandard.frame_content_size(delta) <= len(values) * (4 + width):
            raise ValueError("the delta is larger than its chunk")
        rows = np.frombuffer(zstandard.decompress(delta), np.uint8).reshape(4 + width, -1).T
        gaps, zigzag = (np.ascontiguousarray(part).view(f"<u{part.shape[1]}")[:, 0] for part in np.split(rows, [4], 1))
        values[np.cumsum(gaps, dtype=np.int64)] += (zigzag >> 1) ^ -(zigzag & 1)
    except (zstandard.ZstdError, IndexError) as error:
        raise ValueError(f"the delta is damaged: {error}") from error
    return values.view(np.uint8).data
