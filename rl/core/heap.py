"""Keeping Python's collector, and the C library's allocator, from doing the same work again and again.

These settings last, so they apply only in a process of our own, and never in a user's script or notebook.
"""

import ctypes
import gc

from rl.core.environment import is_users_process


def hurry_start() -> None:
    """For a process of our own that is about to import the large libraries. `settle_heap` ends it."""
    gc.set_threshold(200_000, 50, 100)


def settle_heap(threshold: int = 20_000) -> None:
    """For a process that has started up. What it holds now is not looked at again."""
    if not is_users_process():
        gc.collect()
        gc.freeze()
        gc.set_threshold(threshold, 10, 10)


def free_unused() -> None:
    """For a process that outlives the models it has loaded, whose parts refer to each other."""
    if not is_users_process():
        gc.unfreeze()
    gc.collect()


def reuse_freed_memory() -> None:
    """On a CPU, glibc would hand each large tensor back to the kernel, and fault the next in page by page."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not is_users_process():
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
