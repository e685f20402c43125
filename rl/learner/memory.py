"""Estimates of memory from a model's shape: for `rl check`, for sharing a GPU, and for the default token budget."""

import ctypes
from dataclasses import dataclass
from typing import Any

from rl.config.schema import LearnerConfig, Recipe
from rl.core.model import heads_of
from rl.weights.naming import skeleton

GIB = 1 << 30
_WIDTHS = {"float32": 4, "bfloat16": 2}
_CPU_ACTIVATIONS = 2 * GIB
_GPU_ACTIVATIONS = 0.2  # Of its memory.
_RUNTIME = 1.5 * GIB  # The CUDA context, kernels' workspaces and communication buffers.
_LOGITS = 4 * GIB  # The chunks that are kept, and the gradients of one.


@dataclass(frozen=True)
class Estimate:
    """Bytes on each GPU of a role."""

    engine_weights: float
    engine_cache: float
    """The KV cache of one sequence of full length, which is the least that works."""
    learner_state: float
    learner_activations: float

    @property
    def engine(self) -> float:
        return self.engine_weights + self.engine_cache + _RUNTIME

    @property
    def learner(self) -> float:
        return self.learner_state + self.learner_activations


def reuse_freed_memory() -> None:
    """On a CPU, glibc would hand each large tensor back to the kernel, and fault the next in page by page."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def activation_bytes(config: Any, learner: LearnerConfig, dtype: str) -> float:
    """What the backward pass keeps for each token."""
    (heads, key_heads, size), hidden, width = heads_of(config), config.hidden_size, _WIDTHS[dtype]
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    if getattr(config, "moe_intermediate_size", None):
        inner = config.num_experts_per_tok * (config.moe_intermediate_size + hidden)
    attention = (heads + key_heads) * size
    # Norms keep their input in float32, and some models also have one on each head.
    layer = width * (4 * inner + 4 * hidden + 3 * attention) + 4 * (2 * hidden + attention)
    if learner.activation_checkpointing:
        return 2 * layer + config.num_hidden_layers * hidden * width
    return config.num_hidden_layers * layer


def token_budget(config: Any, learner: LearnerConfig, dtype: str, gpu_bytes: float | None) -> int:
    room, most = (_GPU_ACTIVATIONS * gpu_bytes, 16384) if gpu_bytes else (_CPU_ACTIVATIONS, 2048)
    fitting = int(room / activation_bytes(config, learner, dtype))
    return learner.micro_batch_tokens or min(most, max(256, fitting // 256 * 256))


def estimate(
    recipe: Recipe,
    config: Any,
    critic_config: Any,
    max_seq_len: int,
    gpu_bytes: float | None = None,
    teacher_config: Any = None,
) -> Estimate:
    """For GPUs of `gpu_bytes`, or of 80 GiB."""
    learner, ranks = recipe.learner, recipe.learner.ranks
    dtype = "bfloat16" if recipe.dtype == "auto" else recipe.dtype
    width, stage = _WIDTHS[dtype], learner.stage(dtype)
    parameters = list(skeleton(config, learner.lora).parameters())
    policy, trained = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    critic = sum(p.numel() for p in skeleton(critic_config).parameters()) if critic_config else 0
    held = policy * (2 if recipe.needs_reference and not learner.lora else 1) + critic
    held += sum(p.numel() for p in skeleton(teacher_config).parameters()) if teacher_config else 0
    weights = 0 if learner.offload == "all" else held * width / (ranks if stage == 3 else 1)
    gradients = 4 / (ranks if stage >= 2 else 1) + (width if stage == 1 else 0)
    optimizer = (12 if stage else 8) / (ranks if stage else 1) + (4 / ranks if stage else 0)
    per_trained = gradients + optimizer if learner.offload == "none" else gradients * (stage < 3)
    tokens = max(token_budget(config, learner, dtype, gpu_bytes or 80 * GIB), max_seq_len)
    activations = sum(activation_bytes(c, learner, dtype) for c in (config, critic_config) if c) * tokens
    _, key_heads, size = heads_of(config)
    cache = 2 * config.num_hidden_layers * key_heads * size * width * max_seq_len
    parallel = recipe.rollout.tensor_parallel
    state = weights + (trained + critic) * per_trained + _RUNTIME
    return Estimate(policy * width / parallel, cache / parallel, state, activations + _LOGITS)
