"""Any optimizer's state for one tensor, in a checkpoint's terms: a record in JSON, and pieces of float32 tensors.

The record has the state's structure and its single numbers. Each tensor in it is saved as a kind of piece, such as
`exp_avg`, under the name of the trained tensor.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from rl.learner.checkpoint_files import Piece
from rl.learner.optimizer_plugin import Stepper

Record = dict[str, Any]
Read = Callable[[str, str, tuple[int, ...], range], Tensor]
"""Gives a range of the flattened tensor of this kind, name and shape."""

MOMENTS = ("exp_avg", "exp_avg_sq")
_PLAIN_KIND = re.compile(r"(?!weights$)[a-z0-9_]{1,60}")  # Kinds name files, and some file systems ignore case.


@dataclass(frozen=True)
class Holding:
    """What one stepper has of a trained tensor."""

    stepper: Stepper
    name: str
    shape: tuple[int, ...]
    span: range | None = None
    """The elements that it steps, as a flat tensor. With None it steps the whole tensor."""
    own: range | None = None
    """The part of `span` that this rank saves."""


def adamw_record(updates: int) -> Record:
    """That of a tensor which AdamW has stepped in every update."""
    moments = [[moment, {"dtype": "float32", "kind": moment}] for moment in MOMENTS]
    return {"state": {"dict": [["step", {"dtype": "float32", "value": float(updates)}], *moments]}}


def encode(holding: Holding) -> tuple[Record, dict[str, Piece]]:
    """The record, which is empty before the first step, and a piece for each kind that it names."""
    pieces: dict[str, Piece] = {}

    def encoded(value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, dict):
            return {"dict": [[encoded(key, path), encoded(item, (*path, key))] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [encoded(item, (*path, index)) for index, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        if not torch.is_tensor(value):
            raise TypeError(f"its state {_spelled(path)} is a {type(value).__name__}")
        entry: Record = {"dtype": str(value.dtype).removeprefix("torch.")}
        if value.dim() == 0:
            return entry | {"value": value.item()}
        if holding.span is not None and value.shape != (len(holding.span),):
            raise TypeError(f"its state {_spelled(path)} has neither one number, nor one for each element")
        if holding.span is None and value.shape != holding.shape:
            entry["shape"] = list(value.shape)
        kind = _kind_of(path)
        pieces[kind] = _piece(holding, value.detach())
        return entry | {"kind": kind}

    record = {}
    if state := holding.stepper.state_of(holding.name):
        record["state"] = encoded(state, ())
    if group_state := holding.stepper.group_state_of(holding.name):
        record["group"] = encoded(group_state, ("param_group",))
    return record, pieces


def restore(holding: Holding, record: Record, read: Read) -> None:
    """The reverse of `encode`, whichever ranks held the tensor then, and whether flat or whole."""

    def decoded(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        if "dict" in entry:
            return {decoded(key): decoded(item) for key, item in entry["dict"]}
        if "list" in entry:
            return [decoded(item) for item in entry["list"]]
        if "tuple" in entry:
            return tuple(decoded(item) for item in entry["tuple"])
        dtype = getattr(torch, entry["dtype"])
        if "value" in entry:
            return torch.tensor(entry["value"], dtype=dtype)
        return _read_tensor(holding, entry["kind"], tuple(entry.get("shape", holding.shape)), dtype, read)

    holding.stepper.restore(holding.name, decoded(record.get("state")) or {}, decoded(record.get("group")) or {})


def _spelled(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _kind_of(path: tuple[Any, ...]) -> str:
    spelled = _spelled(path)
    return spelled if _PLAIN_KIND.fullmatch(spelled) else f"state_{xxhash.xxh3_64_hexdigest(repr(path).encode())}"


def _stored_shape(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[tuple[int, ...], int]:
    """With how many float32 hold an element. Narrower types convert without loss, and others are saved as bits."""
    width = max(1, dtype.itemsize // 4)
    return (shape if width == 1 else (*shape, width)), width


def _piece(holding: Holding, tensor: Tensor) -> Piece:
    shape, start, values = tuple(tensor.shape), 0, tensor.reshape(-1)
    if holding.span is not None and holding.own is not None:
        shape, start = holding.shape, holding.own.start
        values = values.narrow(0, start - holding.span.start, len(holding.own))
    shape, width = _stored_shape(shape, tensor.dtype)
    if tensor.dtype.itemsize >= 4:
        values = values.contiguous().view(torch.float32)
    return Piece(holding.name, shape, start * width, values)


def _read_tensor(holding: Holding, kind: str, shape: tuple[int, ...], dtype: torch.dtype, read: Read) -> Tensor:
    span = range(math.prod(shape)) if holding.span is None else holding.span
    stored_shape, width = _stored_shape(shape, dtype)
    values = read(kind, holding.name, stored_shape, range(span.start * width, span.stop * width))
    values = values.view(dtype) if dtype.itemsize >= 4 else values.to(dtype)
    return values.view(shape) if holding.span is None else values
