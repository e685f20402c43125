"""The shipped optimizers."""

from typing import Any

import torch


def adamw(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, fused=True)
