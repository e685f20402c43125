"""Keeping Python's collector from walking the libraries' million objects again and again."""

import gc


def hurry_start() -> None:
    """For a process that is about to import them. `settle_heap` ends it."""
    gc.set_threshold(200_000, 50, 100)


def settle_heap(threshold: int = 20_000) -> None:
    """For a process that has started up. What it holds now is never looked at again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(threshold, 10, 10)
