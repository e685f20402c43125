"""What generated tasks have in common."""

import random
from collections.abc import Iterator

_COUNTS = {"train": 5000, "eval": 200}


def draws(split: str, seed: int) -> Iterator[tuple[str, random.Random]]:
    """An id and a generator for each task, the same in every process."""
    for index in range(_COUNTS[split]):
        yield f"{split}-{index}", random.Random(f"{seed} {split} {index}")
