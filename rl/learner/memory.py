"""Estimates of memory from a model's shape: for `rl check`, for sharing a GPU, and for the default token budget."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl.models.files import heads_of
from rl.models.towers import text_config
from rl.weights.naming import skeleton

if TYPE_CHECKING:
    from rl.config.recipe import LearnerConfig

GIB = 1 << 30
LOGITS = 4 * GIB
"""The head's chunks that are kept, and the gradients of one."""
_WIDTHS = {"float32": 4, "bfloat16": 2}
_CPU_ACTIVATIONS = 2 * GIB
_GPU_ACTIVATIONS = 0.2  # Of its memory.
_RUNTIME = 1.5 * GIB  # The CUDA context, kernels' workspaces and communication buffers.
_PROCESS = 2 * GIB  # Python and the libraries, on the host.


@dataclass(frozen=True)
class Estimate:
    """Bytes on each GPU of a role, and on the host for each of its actors."""

    engine_weights: float
    engine_cache: float
    """The KV cache of one sequence of full length, which is the least that works."""
    learner_state: float
    learner_activations: float
    engine_step: float = 0.0
    """The activations and logits of vLLM's largest step."""
    engine_host: float = 0.0
    learner_host: float = 0.0

    @property
    def engine(self) -> float:
        return self.engine_weights + self.engine_cache + self.engine_step + _RUNTIME

    @property
    def learner(self) -> float:
        return self.learner_state + self.learner_activations


def activation_bytes(config: Any, dtype: str, checkpointing: bool = False) -> float:
    """What the backward pass keeps for each token."""
    (heads, key_heads, size), hidden, width = heads_of(config), config.hidden_size, _WIDTHS[dtype]
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    if active := getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None):
        inner = active * ((getattr(config, "moe_intermediate_size", None) or inner) + hidden)
    attention = (heads + key_heads) * size
    # Norms keep their input in float32, and some models also have one on each head.
    layer = width * (4 * inner + 4 * hidden + 3 * attention) + 4 * (2 * hidden + attention)
    if checkpointing:
        return 2 * layer + config.num_hidden_layers * hidden * width
    return config.num_hidden_layers * layer


def training_bytes(dtype: str, stage: int, ranks: int) -> tuple[float, float]:
    """Of gradients and of the optimizer, for each trained parameter on each rank."""
    gradients = 4 / (ranks if stage >= 2 else 1) + (_WIDTHS[dtype] if stage == 1 else 0)
    # From stage 1 on there are master weights, and a flat copy of the gradient during the step.
    return gradients, 16 / ranks if stage else 8


def token_budget(config: Any, dtype: str, gpu_bytes: float | None, checkpointing: bool = False) -> int:
    room, most = (_GPU_ACTIVATIONS * gpu_bytes, 16384) if gpu_bytes else (_CPU_ACTIVATIONS, 2048)
    fitting = int(room / activation_bytes(config, dtype, checkpointing))
    return min(most, max(256, fitting // 256 * 256))


def _engine_step_bytes(config: Any, width: int, gpu_bytes: float) -> float:
    tokens, sequences = (16384, 1024) if gpu_bytes >= 70 * GIB else (8192, 256)  # vLLM's defaults.
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    # Its sampler holds about four float32 copies of the logits.
    return tokens * width * (3 * inner + 4 * config.hidden_size) + sequences * config.vocab_size * 4 * 4


def estimate(
    learner: "LearnerConfig",
    dtype: str,
    config: Any,
    max_seq_len: int,
    gpu_bytes: float | None = None,
    *,
    tensor_parallel: int = 1,
    has_engines: bool = True,
    snapshots_on_gpu: bool = False,
    has_reference: bool = False,
    critic_config: Any = None,
    teacher_config: Any = None,
) -> Estimate:
    """For GPUs of `gpu_bytes`, or of 80 GiB. `dtype` is the recipe's, and `config` the model's."""
    ranks = learner.ranks
    config, critic_config = text_config(config), critic_config and text_config(critic_config)  # No tower is loaded.
    dtype = "float32" if dtype == "float32" else "bfloat16"
    width, stage, checkpointing = _WIDTHS[dtype], learner.stage(dtype), learner.activation_checkpointing
    parameters = list(skeleton(config, learner.lora).parameters())
    policy, trained = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    critic = sum(p.numel() for p in skeleton(critic_config).parameters()) if critic_config else 0
    held = policy * (2 if has_reference and not learner.lora else 1) + critic
    held += sum(p.numel() for p in skeleton(teacher_config).parameters()) if teacher_config else 0

    weights = held * width / (ranks if stage == 3 else 1)
    gradients, optimizer = (size * (trained + critic) for size in training_bytes(dtype, stage, ranks))
    offloaded = optimizer + gradients * (stage == 3) if learner.offload != "none" else 0
    offloaded += weights if learner.offload == "all" else 0
    streamed = trained * width if has_engines else 0
    snapshot = streamed / ranks
    state = weights + gradients + optimizer - offloaded + snapshot * snapshots_on_gpu + _RUNTIME

    budget = learner.micro_batch_tokens or token_budget(config, dtype, gpu_bytes or 80 * GIB, checkpointing)
    per_token = sum(activation_bytes(c, dtype, checkpointing) for c in (config, critic_config) if c)
    _, key_heads, size = heads_of(config)
    cache = 2 * config.num_hidden_layers * key_heads * size * width * max_seq_len
    return Estimate(
        engine_weights=policy * width / tensor_parallel,
        engine_cache=cache / tensor_parallel,
        learner_state=state,
        learner_activations=per_token * max(budget, max_seq_len) + LOGITS,
        engine_step=_engine_step_bytes(config, width, gpu_bytes or 80 * GIB),
        engine_host=streamed + tensor_parallel * _PROCESS,
        learner_host=2 * snapshot + offloaded + _PROCESS,
    )
