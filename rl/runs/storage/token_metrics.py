"""Writing the files of `token_metrics/`. This is a stored format: add keys, but never change or remove one."""

import gzip
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core

from rl.core.disk import write_atomically
from rl.runs.storage.files import to_json

_EPISODE_KEYS = ("env", "task", "epoch", "episode")
_DECIMALS = 4


def write_token_metrics(path: Path, episodes: Iterable[tuple[Mapping[str, Any], Mapping[str, np.ndarray]]]) -> None:
    """Takes each episode's line of `episodes/`, and its values for each token."""
    content = b"".join(_line(row, metrics) for row, metrics in episodes)
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, gzip.compress(content, compresslevel=1))


def _line(row: Mapping[str, Any], metrics: Mapping[str, np.ndarray]) -> bytes:
    head = to_json({key: row[key] for key in _EPISODE_KEYS}).encode()
    # A float32 would be written with all the digits of its rounding error.
    rounded = {name: values.astype(np.float64).round(_DECIMALS).tolist() for name, values in metrics.items()}
    numbers = pydantic_core.to_json(rounded, inf_nan_mode="null")  # Several times as fast as the standard library.
    return head.removesuffix(b"}") + b", " + numbers.removeprefix(b"{") + b"\n"
