"""Keeping Python's collector, and the C library's allocator, from doing the same work again and again."""

import ctypes
import gc


def hurry_start() -> None:
    """For a process that is about to import them. `settle_heap` ends it."""
    gc.set_threshold(200_000, 50, 100)


def settle_heap(threshold: int = 20_000) -> None:
    """For a process that has started up. What it holds now is never looked at again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(threshold, 10, 10)


def reuse_freed_memory() -> None:
    """On a CPU, glibc would hand each large tensor back to the kernel, and fault the next in page by page."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
