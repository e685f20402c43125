"""Lossless differences between two versions of a chunk, and whether asking for them saves time."""

from typing import Literal

import zstandard

from rl.weights import changes

Mode = Literal["auto", "always", "never"]

_RETRY_AFTER = 16


def encode(old: memoryview, new: memoryview, width: int, device: str = "cpu") -> bytes | None:
    """For elements of `width` bytes. None if `new` itself is as cheap."""
    planes = changes.find(old, new, width, device)
    if planes is None:
        return None
    coder = zstandard.ZstdCompressor(level=1).compressobj(planes.size)
    blocks = [
        coder.compress(plane.tobytes()) + coder.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for plane in planes
        if len(plane)
    ]
    delta = b"".join(blocks) + coder.flush()
    return delta if len(delta) < len(new) else None


def apply(memory: memoryview, delta: bytes, width: int) -> None:
    """In place. Raises `ValueError` if `delta` is not one that `encode` could have made for this memory."""
    try:
        if not 0 <= zstandard.frame_content_size(delta) <= changes.most_bytes(len(memory), width):
            raise ValueError("the delta is larger than its chunk")
        changes.apply(memory, zstandard.decompress(delta), width)
    except zstandard.ZstdError as error:
        raise ValueError(f"the delta is damaged: {error}") from error


class Choice:
    """Deltas trade time on the link for time to code. Under `auto`, an engine times both ways and takes the faster."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self._seconds_per_byte: dict[bool, float] = {}
        self._full_in_a_row = 0

    def wants_deltas(self) -> bool:
        if self.mode != "auto":
            return self.mode == "always"
        # Fewer elements change as the rate falls, so deltas that lost get another try.
        if len(self._seconds_per_byte) < 2 or self._full_in_a_row >= _RETRY_AFTER:
            return False in self._seconds_per_byte
        return self._seconds_per_byte[True] < self._seconds_per_byte[False]

    def record(self, used_deltas: bool, size: int, seconds: float) -> None:
        self._seconds_per_byte[used_deltas] = seconds / size
        self._full_in_a_row = 0 if used_deltas else self._full_in_a_row + 1
