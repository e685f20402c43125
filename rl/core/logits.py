"""The output layer's product without rounding, which the learner and the transformers engine share."""

import torch
from torch import Tensor


def float32_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In bfloat16, a logit of 20 would be rounded to the nearest 0.125."""
    if hidden.is_cuda and weight.dtype != torch.float32:
        products = torch.mm(hidden.flatten(0, -2), weight.T, out_dtype=torch.float32).unflatten(0, hidden.shape[:-1])
    else:
        products = hidden.float() @ weight.float().T
    return products if bias is None else products.add_(bias)
