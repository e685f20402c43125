"""The learner's choice between grouped matrix products for experts and a loop over them, and the trial for it."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from rl.models.experts import stacked_experts, use_grouped_products
from rl.weights.naming import full_shape

# The kernels depend on an expert's size and not on their number, and a whole layer's copy would take gigabytes.
_EXPERTS = 4
_TOP_K = 2
_TOKENS = (301, 3)


def group_products(model: nn.Module, grouped: bool) -> None:
    """transformers groups them by default, also where the kernel then refuses the model's sizes."""
    for experts in stacked_experts(model).values():
        use_grouped_products(experts, grouped)


def trial(model: Any, device: torch.device, grouped: bool) -> list[Tensor]:
    """Outputs and gradients of a few random experts of the model's size. The second of them gets no token."""
    experts = _random_copy(next(iter(stacked_experts(model).values())), device)
    use_grouped_products(experts, grouped)
    trained = [parameter for parameter in experts.parameters() if parameter.requires_grad]
    width = experts.down_proj.shape[2 if experts.is_transposed else 1]
    results = []
    for tokens in _TOKENS:
        hidden = torch.randn(tokens, width, device=device, dtype=model.dtype, requires_grad=True)
        scores = torch.rand(tokens, _EXPERTS, device=device)
        scores[:, 1] = 0
        weights, chosen = scores.topk(_TOP_K)
        weights = weights.to(model.dtype).requires_grad_()
        output = experts.forward(hidden, chosen, weights)
        gradients = torch.autograd.grad(output, [hidden, weights, *trained], torch.randn_like(output))
        # Their rows' sums, to keep little of a large expert's gradient.
        results += [output, *(gradient.sum(dim=-1, dtype=torch.float32) for gradient in gradients)]
    return results


def _random_copy(real: Any, device: torch.device) -> Any:
    """With its own parameters and configuration, since ZeRO-3 or expert parallelism may have divided the real ones."""
    experts = copy.copy(real)
    vars(experts).pop("forward", None)  # Expert parallelism's, which would send the tokens to the real experts.
    experts.config, experts.num_experts, experts._parameters = copy.deepcopy(real.config), _EXPERTS, {}
    for name, parameter in real.named_parameters(recurse=False):
        shape = full_shape(parameter)[1:]
        values = torch.randn(_EXPERTS, *shape, device=device, dtype=parameter.dtype) / math.sqrt(shape[-1])
        experts._parameters[name] = nn.Parameter(values, parameter.requires_grad)
    return experts
