"""Calling an advantage that sees a whole `Group`, and checking what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rl.core.api import Group
from rl.core.errors import UserError, describe

OWN_FIELD = "own/"
"""Starts the name of a field that an advantage attached, so that it cannot replace one of ours."""

Fields = dict[str, np.ndarray]


def credit_group(advantage: Callable[[Group], Any], group: Group, lengths: list[int]) -> list[Fields]:
    """For each episode, its `advantages` and the plugin's own fields, with a value for each of its trained tokens."""
    try:
        result = advantage(group)
    except Exception as error:
        raise UserError(f"algorithm.advantage failed on {group.task.place}: {describe(error)}\nCorrect it.") from error
    is_array = isinstance(result, torch.Tensor | np.ndarray) and result.ndim > 0
    if not (is_array or isinstance(result, Sequence)) or len(result) != len(lengths):
        raise UserError(
            f"algorithm.advantage returned {result!r:.200} for a group of {len(lengths)} episodes.\n"
            "Return a list or a tensor with one entry for each episode."
        )
    return [_fields(entry, length) for entry, length in zip(result, lengths, strict=True)]


def require_same_fields(credited: list[Fields]) -> None:
    """Episodes of any groups may share a micro-batch, where a field is one tensor."""
    names = {frozenset(fields) for fields in credited}
    if len(names) > 1:
        odd = min(frozenset.union(*names) - frozenset.intersection(*names)).removeprefix(OWN_FIELD)
        raise UserError(f"algorithm.advantage gave only some episodes the field {odd!r}.\nGive every episode the same.")


def _fields(entry: Any, length: int) -> Fields:
    named = entry if isinstance(entry, Mapping) else {"advantages": entry}
    if "advantages" not in named:
        raise UserError(f"algorithm.advantage returned a dict of {list(named)}.\nIt must also have 'advantages'.")
    return {
        name if name == "advantages" else f"{OWN_FIELD}{name}": _for_each_token(name, values, length)
        for name, values in named.items()
    }


def _for_each_token(name: str, values: Any, length: int) -> np.ndarray:
    remedy = f"Give one finite number, or one for each of the episode's {length} trained tokens."
    try:
        tensor = torch.as_tensor(values, dtype=torch.float32).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"algorithm.advantage returned {values!r:.200} as an episode's {name}.\n{remedy}") from error
    if tensor.shape not in ((), (length,)):
        raise UserError(
            f"algorithm.advantage returned the shape {list(tensor.shape)} as an episode's {name}.\n{remedy}"
        )
    if not tensor.isfinite().all():
        raise UserError(f"algorithm.advantage returned NaN or infinity in an episode's {name}.\n{remedy}")
    return tensor.expand(length).numpy().copy()
