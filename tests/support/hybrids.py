"""Tiny random models that mix attention with recurrent or convolutional layers."""

from unittest import mock

import torch

from tests.support import models

_MIXED = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
_DELTA = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRIDS = {
    "qwen3_next": _MIXED | _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "olmo_hybrid": _MIXED | _DELTA,
    "kimi_linear": _MIXED | {"linear_head_dim": 16, "linear_num_heads": 4, "num_key_value_heads": 4} | _EXPERTS,
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "granitemoehybrid": _MIXED | _MAMBA2 | {"num_local_experts": 4, "shared_intermediate_size": 32},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 256},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    "lfm2_moe": _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
}
WITHOUT_TREES = {
    "mamba": {},
    "mamba2": {"num_heads": 8, "state_size": 16, "n_groups": 2, "chunk_size": 16},
    "minimax": _MIXED | {"num_local_experts": 4, "block_size": 16},
}


def build(family, **changes):
    """Any family of `models` too. Convolutions start so small that a leak would hide below the tolerance."""
    with mock.patch.dict(models.RECENT, {name: (name, options) for name, options in (HYBRIDS | WITHOUT_TREES).items()}):
        model = models.build(family, **changes)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):
            torch.nn.init.normal_(module.weight, std=0.5)
    return model
