"""Muon: momentum, with each matrix of the update made nearly orthogonal.

torch.optim.Muon computes the same, but takes no stacks of matrices, and so no experts.
"""

import math
from typing import Any

import torch
from torch import Tensor

# Of the quintic that Muon's authors chose. It lifts small singular values fast, and leaves them all near 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-7
_ADAMW_RMS = 0.2  # The usual root mean square of AdamW's update, at a learning rate of 1.


def orthogonalised(matrices: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """By Newton-Schulz iteration, for each matrix in the last two dimensions."""
    stack = matrices.reshape(-1, *matrices.shape[-2:]).to(dtype)
    is_tall = stack.shape[1] > stack.shape[2]
    if is_tall:  # The Gram matrix of the shorter side is the smaller one.
        stack = stack.mT
    # The iteration diverges for singular values much above 1, and this norm is a bound on them.
    stack = stack / torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp(min=_SMALLEST_NORM)
    for _ in range(steps):
        gram = stack @ stack.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        stack = torch.baddbmm(stack, polynomial, stack, beta=_LINEAR)
    return (stack.mT if is_tall else stack).reshape(matrices.shape)


class Muon(torch.optim.Optimizer):
    """For matrices and stacks of them. Each group brings its own `lr` and `weight_decay`."""

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, nesterov: bool, ns_steps: int, ns_dtype: torch.dtype | None
    ) -> None:
        """Without `ns_dtype` the iteration runs in bfloat16 on GPUs, and in float32 on CPUs, where that is faster."""
        super().__init__(groups, {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps})
        self._ns_dtype = ns_dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    self._update(weights, weights.grad, group)

    def _update(self, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, momentum = self.state[weights], group["momentum"]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weights)
        average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        direction = gradient.lerp(average, momentum) if group["nesterov"] else average

        dtype = self._ns_dtype or (torch.float32 if weights.is_cpu else torch.bfloat16)
        update = orthogonalised(direction, group["ns_steps"], dtype)
        # An orthogonal matrix has a root mean square of 1 / sqrt(its longer side).
        scale = _ADAMW_RMS * math.sqrt(max(weights.shape[-2:]))
        if group["weight_decay"]:
            weights.mul_(1 - group["lr"] * group["weight_decay"])
        weights.add_(update, alpha=-group["lr"] * scale)
