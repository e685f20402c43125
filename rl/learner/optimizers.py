"""The shipped optimizers. docs/learner.md says how to write another."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from rl.learner.muon import Muon


def adamw(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """torch's fused AdamW."""
    return torch.optim.AdamW(groups, fused=True)


def muon(
    groups: list[dict[str, Any]],
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.95,
    nesterov: bool = True,
    ns_steps: Annotated[int, Field(ge=1, lt=100)] = 5,
    ns_dtype: Literal["auto", "bfloat16", "float32"] = "auto",
) -> torch.optim.Optimizer:
    """Muon for the matrices inside the layers, and AdamW for all else. AdamW's learning rates carry over."""
    if not groups[0]["hidden"]:
        return adamw(groups)
    return Muon(groups, momentum, nesterov, ns_steps, None if ns_dtype == "auto" else getattr(torch, ns_dtype))
