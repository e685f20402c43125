"""What a part has found."""

import importlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


class Skipped(Exception):
    """The part cannot run on this machine."""


class Failed(Exception):
    """A result is wrong."""


@dataclass
class Report:
    lines: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)

    def say(self, line: str) -> None:
        self.lines.append(line)
        print(line, flush=True)  # To the log, which outlives a part that is cut off.

    def within(self, name: str, found: float, limit: float) -> None:
        self.figures[name] = found
        if not found <= limit:
            raise Failed(f"{name}: {found:.2g}, but the limit is {limit:g}")
        self.say(f"{name}: {found:.2g} (limit {limit:g})")


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def can_import(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def needs(*modules: str) -> None:
    if missing := next((module for module in modules if not can_import(module)), None):
        raise Skipped(f"{missing} cannot be imported.")


def distance(found: Iterable[Tensor], wanted: Iterable[Tensor]) -> float:
    """The largest error of any tensor, relative to that tensor's norm."""
    pairs = ((a.detach().double().cpu(), b.detach().double().cpu()) for a, b in zip(found, wanted, strict=True))
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())


def working_dtype(device: torch.device) -> torch.dtype:
    """What a run uses there by default."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
