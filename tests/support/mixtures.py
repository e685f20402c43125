"""Plain transformers as the reference for routing, with each family's gate weights written out."""

from contextlib import contextmanager

import numpy as np
import torch

from tests.support import models


def _softmax_of_chosen(router, logits, chosen):
    return logits.gather(1, chosen).softmax(1)


def _softmax_of_all(router, logits, chosen):
    return _softmax_of_chosen(router, logits, chosen) if router.norm_topk_prob else logits.softmax(1).gather(1, chosen)


def _scaled_sigmoid(router, logits, chosen):
    scores = logits.sigmoid().gather(1, chosen)
    return router.routed_scaling_factor * scores / scores.sum(1, keepdim=True)


GATE_WEIGHTS = {
    "qwen3_moe": _softmax_of_all,
    "mixtral": _softmax_of_chosen,
    "gpt_oss": _softmax_of_chosen,
    "deepseek_v3": _scaled_sigmoid,
    "glm4_moe": _scaled_sigmoid,
}


@contextmanager
def _hooked(model, hook):
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    handles = [
        router.register_forward_hook(lambda router, _, output, layer=layer: hook(layer, router, output))
        for layer, router in enumerate(routers)
    ]
    yield
    for handle in handles:
        handle.remove()


@torch.no_grad()
def own_routes(model, ids):
    """Those of `ids[:-1]`, as an engine gives them."""
    chosen = []
    with _hooked(model, lambda layer, router, output: chosen.append(output[2])):
        model(torch.tensor([list(ids[:-1])], device=model.device), use_cache=False)
    return np.sort(torch.stack(chosen, dim=1).cpu().numpy(), axis=2).astype(np.uint8)


def forced_logprobs(model, context, sampled, routes, temperature=1.0):
    """Each sampled token's log-probability, with every position sent to these experts."""

    def force(layer, router, output):
        logits, _, own = output
        chosen = torch.cat([torch.from_numpy(routes[:, layer]).to(own), own[-1:]])
        return logits, GATE_WEIGHTS[model.config.model_type](router, logits, chosen), chosen

    with _hooked(model, force):
        return models.logprobs(model, context, sampled, temperature)
