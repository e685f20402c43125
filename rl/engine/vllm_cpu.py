"""vLLM's CPU build without a compiler. Its own defaults expect one, and long prompts."""

import copy
import platform
from typing import Any

import torch
from torch import Tensor

from rl.engine.truncation import likeliest, only


def block_size(dtype: str) -> int:
    """Only whole blocks are shared between prompts, and the default of 128 exceeds a short one."""
    # vLLM's float32 attention has a kernel for 16. Those for bfloat16 on AMX, and for other processors, need 32.
    return 16 if (platform.machine(), dtype) == ("x86_64", "float32") else 32


def allow_small_blocks() -> None:
    """vLLM refuses blocks of 16, although it has the kernel. The check of an engine's weights would show a fault."""
    from vllm.v1.attention.backend import MultipleOf
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_: [MultipleOf(16)])


def keep_plain_experts() -> None:
    """With any adapter, vLLM gives experts a Triton kernel, which this build lacks. Ours leave the experts alone."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

    select = method.select_unquantized_moe_backend

    def select_without_lora(moe_config: Any) -> Any:
        plain = copy.copy(moe_config)
        plain.is_lora_enabled = False
        return select(moe_config=plain)

    method.select_unquantized_moe_backend = select_without_lora


def truncate_without_sorting() -> None:
    """For top-p vLLM sorts the whole vocabulary, even after a top-k, which can take longer than the model does."""
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    by_sorting = sampler.apply_top_k_top_p

    def truncate(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
        if k is None:
            return by_sorting(logits, k, p)
        for top_k in k.unique().tolist():
            rows = k == top_k
            scores, top_p = logits[rows], None if p is None else p[rows]
            if top_k < logits.shape[1]:
                logits[rows] = only(scores, *likeliest(scores, top_k, None if top_p is None else top_p[:, None]))
            elif top_p is not None and (top_p < 1).any():
                logits[rows] = by_sorting(scores, None, top_p)
        return logits

    sampler.apply_top_k_top_p = truncate


def rotate_latent_attention_plainly(model: Any) -> None:
    """Latent attention rotates keys that are a slice of a wider tensor, which the build's kernel gets wrong."""
    from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

    for module in model.modules():
        if isinstance(module, MultiHeadLatentAttentionWrapper) and module.rotary_emb is not None:
            module.rotary_emb._forward_method = module.rotary_emb.forward_native


def fuse_norms(model: Any) -> None:
    """The build has a kernel for them, but runs seven separate operations instead."""
    from vllm.model_executor.layers.layernorm import RMSNorm

    for module in model.modules() if hasattr(torch.ops._C, "fused_add_rms_norm") else ():
        if type(module) is RMSNorm and module.has_weight and module.variance_size_override is None:
            module._forward_method = _fused(module)


def _fused(norm: Any) -> Any:
    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        if x.dim() != 2 or not x.is_contiguous() or x.dtype != norm.weight.dtype:
            return norm.forward_native(x, residual)
        if residual is not None:  # In place, as on a GPU.
            torch.ops._C.fused_add_rms_norm(x, residual, norm.weight, norm.variance_epsilon)
            return x, residual
        output = torch.empty_like(x)
        torch.ops._C.rms_norm(output, x, norm.weight, norm.variance_epsilon)
        return output

    return forward
