"""Estimates of memory from a model's shape: for `rl check`, for sharing a GPU, and for the default token budget."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rl.learner.optimizer_plugin import hidden_matrices
from rl.learner.shape import ModelShape, Parameters, active_experts, first_field, inner_size
from rl.models.files import heads_of

if TYPE_CHECKING:
    from rl.config.learner import LearnerConfig

GIB = 1 << 30
ASSUMED_GPU_BYTES = 80 * GIB
"""For a machine that has no GPU, or does not tell its size."""
LOGITS = 4 * GIB
"""The head's chunks that are kept, and the gradients of one."""
WIDTHS = {"float32": 4, "bfloat16": 2}
_CPU_ACTIVATIONS = 2 * GIB
_GPU_ACTIVATIONS = 0.2  # Of its memory.
_RUNTIME = 1.5 * GIB  # The CUDA context, kernels' workspaces and communication buffers.
_PROCESS = 2 * GIB  # Python and the libraries, on the host.
# For each element of a tensor that is stepped whole: its weights, its gradient, and Muon's intermediate results.
_WHOLE_STEP_BYTES = 20
_EXPERT_IMBALANCE = 1.5  # The tokens that the busiest rank's experts get, over an even share. It is an assumption.


@dataclass(frozen=True)
class Workload:
    """What a stage's memory depends on, however it is divided among GPUs."""

    policy: ModelShape
    dtype: str
    """`float32` or `bfloat16`."""
    max_seq_len: int
    reference: ModelShape | None = None
    """A second model that the learner only scores with: the policy's first weights, or a teacher."""
    critic: ModelShape | None = None

    @property
    def held(self) -> Parameters:
        """All that the learner loads."""
        shapes = filter(None, (self.policy, self.reference, self.critic))
        return sum((shape.parameters for shape in shapes), Parameters())

    def computed_with(self, expert_parallel: int) -> float:
        """Of `held`, on one rank. A teacher or critic whose experts cannot be divided evenly is left whole."""
        total = 0.0
        for shape in filter(None, (self.policy, self.reference, self.critic)):
            is_divided = shape.experts % expert_parallel == 0
            total += shape.parameters.on_rank(expert_parallel if is_divided else 1)
        return total

    @property
    def trained(self) -> Parameters:
        return self.policy.trained + self.critic.trained if self.critic else self.policy.trained

    @functools.cached_property
    def trained_tensors(self) -> dict[bool, "_Tensors"]:
        """By whether they are hidden matrices."""
        sizes: dict[bool, list[int]] = {True: [], False: []}
        for shape in filter(None, (self.policy, self.critic)):
            hidden = hidden_matrices(shape.skeleton)
            for name, parameter in shape.skeleton.named_parameters():
                if parameter.requires_grad:
                    sizes[name in hidden].append(parameter.numel())
        return {is_hidden: _Tensors(sum(own), max(own, default=0)) for is_hidden, own in sizes.items()}

    @functools.cached_property
    def _activations(self) -> list["_Activations"]:
        return [_activations_of(shape.config, self.dtype) for shape in (self.policy, self.critic) if shape]

    def token_bytes(self, learner: "LearnerConfig") -> float:
        """The activations of each token on a rank."""
        division = learner.activation_checkpointing, learner.sequence_parallel, learner.expert_parallel
        return sum(activations.of_token(*division) for activations in self._activations)


class _Tensors(NamedTuple):
    """Counts of elements."""

    total: int
    largest: int


class EngineMemory(NamedTuple):
    """Bytes on each GPU of an engine."""

    weights: float
    cache: float
    """The KV cache of one sequence of full length, which is the least that works."""
    step: float
    """The activations and logits of vLLM's largest step."""

    @property
    def least(self) -> float:
        return self.weights + self.cache + self.step + _RUNTIME


@dataclass(frozen=True)
class Estimate:
    """Bytes on each GPU of a role, and on the host for each of its actors."""

    engine_memory: EngineMemory
    learner_state: float
    learner_activations: float
    engine_host: float
    learner_host: float

    @property
    def engine(self) -> float:
        return self.engine_memory.least

    @property
    def engine_cache(self) -> float:
        return self.engine_memory.cache

    @property
    def learner(self) -> float:
        return self.learner_state + self.learner_activations


class _Activations(NamedTuple):
    """The bytes that one layer keeps of a token for the backward pass, and the parts that parallelism changes."""

    layer: int
    layers: int
    hidden: int
    """Of the layer's input, which is all that checkpointing keeps."""
    routed: int
    """The part of `layer` that is inside routed experts."""
    dispatched: int
    """Of its copies on their way to other ranks' experts, and back."""
    attended: int
    """Of the attention's output."""
    key_head: int
    """Of one head's key and value."""
    key_heads: int

    def of_token(self, checkpointing: bool, sequence_parallel: int = 1, expert_parallel: int = 1) -> float:
        layer: float = self.layer
        if sequence_parallel > 1:
            # The output is kept on both sides of its all-to-all, and key heads are repeated until they divide evenly.
            repeats = math.lcm(self.key_heads, sequence_parallel) - self.key_heads
            layer += self.attended + repeats * self.key_head
        if expert_parallel > 1:
            layer += _EXPERT_IMBALANCE * (self.routed + self.dispatched) - self.routed
        if checkpointing:  # One layer is computed again, beside its gradients.
            return 2 * layer + self.layers * self.hidden
        return self.layers * layer


def _activations_of(config: Any, dtype: str) -> _Activations:
    (heads, key_heads, size), hidden, width = heads_of(config), config.hidden_size, WIDTHS[dtype]
    inner, routed = inner_size(config), 0
    if active := active_experts(config):
        expert = first_field(config, "moe_intermediate_size") or inner
        routed = active * (expert + hidden)
        shared = first_field(config, "shared_expert_intermediate_size", "shared_intermediate_size")
        if getattr(config, "enable_moe_block", False):  # Gemma 4 keeps its dense layer beside the experts.
            shared = inner
        inner = routed + (shared or first_field(config, "n_shared_experts") * expert)
    attention = (heads + key_heads) * size
    # Norms keep their input in float32, and some models also have one on each head.
    layer = width * (4 * inner + 4 * hidden + 3 * attention) + 4 * (2 * hidden + attention)
    return _Activations(
        layer,
        config.num_hidden_layers,
        hidden=width * hidden,
        routed=width * 4 * routed,
        dispatched=width * 2 * active * hidden,
        attended=width * heads * size,
        key_head=width * 2 * size,
        key_heads=key_heads,
    )


def activation_bytes(config: Any, dtype: str, checkpointing: bool = False) -> float:
    """What the backward pass keeps for each token."""
    return _activations_of(config, dtype).of_token(checkpointing)


def training_bytes(dtype: str, stage: int, ranks: int) -> tuple[float, float]:
    """Of gradients and of AdamW, for each trained parameter on each of the `ranks` that compute with it."""
    gradients = 4 / (ranks if stage >= 2 else 1) + (WIDTHS[dtype] if stage == 1 else 0)
    # From stage 1 on there are master weights, and a flat copy of the gradient during the step.
    return gradients, 16 / ranks if stage else 8


def token_budget(config: Any, dtype: str, gpu_bytes: float | None, checkpointing: bool = False) -> int:
    room, most = (_GPU_ACTIVATIONS * gpu_bytes, 16384) if gpu_bytes else (_CPU_ACTIVATIONS, 2048)
    fitting = int(room / activation_bytes(config, dtype, checkpointing))
    return min(most, max(256, fitting // 256 * 256))


def engine_memory(
    shape: ModelShape, dtype: str, max_seq_len: int, tensor_parallel: int, gpu_bytes: float, bits: int | None = None
) -> EngineMemory:
    """`bits` are those of a quantised weight. The embedding and the head are never quantised."""
    width = WIDTHS[dtype]
    in_layers = shape.parameters.total - shape.embeddings
    weights = shape.embeddings * width + in_layers * (bits / 8 if bits else width)
    # vLLM never divides a head, so GPUs beyond the key heads hold copies. A latent cache is whole on each.
    cached = shape.latent_size or 2 * math.ceil(shape.key_heads / tensor_parallel) * shape.head_size

    tokens, sequences = (16384, 1024) if gpu_bytes >= 70 * GIB else (8192, 256)  # vLLM's defaults.
    activations = tokens * width * (3 * shape.inner + 4 * shape.hidden)
    logits = sequences * shape.vocabulary * 4 * 4  # Its sampler holds about four float32 copies.
    cache = shape.caching_layers * cached * width * max_seq_len
    return EngineMemory(weights / tensor_parallel, cache, activations + logits)


def _learner_state(workload: Workload, learner: "LearnerConfig") -> tuple[float, float]:
    """The bytes of a rank's weights, gradients and optimizer: on its GPU, and offloaded to the host."""
    dtype, ranks, expert_parallel = workload.dtype, learner.ranks, learner.expert_parallel
    width, stage, trained = WIDTHS[dtype], learner.stage(dtype), workload.trained

    weights = width * (workload.held.total / ranks if stage == 3 else workload.computed_with(expert_parallel))

    # ZeRO divides an expert's state among the ranks that hold that expert.
    groups = (trained.dense, ranks), (trained.experts / expert_parallel, ranks // expert_parallel)
    gradients = sum(count * training_bytes(dtype, stage, holders)[0] for count, holders in groups)
    optimizer = sum(count * training_bytes(dtype, stage, holders)[1] for count, holders in groups)
    optimizer += _beyond_adamw(workload, learner)

    offloaded = 0.0
    if learner.offload != "none":
        offloaded += optimizer + (gradients if stage == 3 else 0)
    if learner.offload == "all":
        offloaded += weights
    return weights + gradients + optimizer - offloaded + _gathered_bytes(workload, learner), offloaded


def _beyond_adamw(workload: Workload, learner: "LearnerConfig") -> float:
    """How many bytes more than AdamW the recipe's optimizer needs on the fullest rank. It may be fewer."""
    # Not at the top, since the GPU check imports this file on machines without pyarrow or pydantic.
    from rl.learner.optimizer_trial import ADAMW, expected_profile

    profile = expected_profile(learner)
    if profile == ADAMW:
        return 0
    stage, ranks, tensors = learner.stage(workload.dtype), learner.ranks, workload.trained_tensors
    hidden, others = tensors[True].total, tensors[False].total
    share = (hidden + others) / ranks
    if stage == 0:
        on_rank = {True: workload.trained.on_rank(learner.expert_parallel) - others, False: others}
    elif stage < 3 and profile.others.state_bytes > profile.hidden.state_bytes:
        # The tensors are laid end to end, so the embedding may fill one rank's share.
        on_rank = {True: share - min(share, others), False: min(share, others)}
    else:
        on_rank = {True: hidden / ranks, False: others / ranks}

    state = workspace = 0.0
    for is_hidden, traits in ((True, profile.hidden), (False, profile.others)):
        count = on_rank[is_hidden]
        if not traits.is_elementwise:
            largest = tensors[is_hidden].largest
            # Owners share the tensors at stage 0 too. They cannot split one, so a rank may have one too many.
            count = (count if stage else tensors[is_hidden].total / ranks) + largest * (ranks > 1)
            workspace = max(workspace, _WHOLE_STEP_BYTES * largest)
        state += count * traits.state_bytes
    return state + workspace - ADAMW.hidden.state_bytes * sum(on_rank.values())


def _gathered_bytes(workload: Workload, learner: "LearnerConfig") -> float:
    """Under ZeRO-3: the layer that runs and the next one, and one layer's whole gradient until it is reduced."""
    if learner.stage(workload.dtype) < 3:
        return 0
    policy, width = workload.policy, WIDTHS[workload.dtype]
    layer = policy.largest_layer.on_rank(learner.expert_parallel)
    largest = max(layer, policy.vocabulary * policy.hidden)
    return width * (layer + largest) + (0 if learner.lora else width * largest)


def rank_tokens(workload: Workload, learner: "LearnerConfig", gpu_bytes: float) -> int:
    """The most that a rank holds at once. A context above the budget makes a micro-batch of its own."""
    budget = learner.micro_batch_tokens
    if budget is None:
        budget = token_budget(workload.policy.config, workload.dtype, gpu_bytes, learner.activation_checkpointing)
    return max(budget, math.ceil(workload.max_seq_len / learner.sequence_parallel))


def estimate(
    workload: Workload,
    learner: "LearnerConfig",
    gpu_bytes: float | None = None,
    *,
    tensor_parallel: int = 1,
    engine_bits: int | None = None,
    has_engines: bool = True,
    snapshots_on_gpu: bool = False,
) -> Estimate:
    """For GPUs of `gpu_bytes`, or of 80 GiB."""
    gpu_bytes, policy = gpu_bytes or ASSUMED_GPU_BYTES, workload.policy
    streamed = policy.trained.total * WIDTHS[workload.dtype] if has_engines else 0
    snapshot = streamed / learner.ranks
    state, offloaded = _learner_state(workload, learner)

    on_host = 2 * snapshot + offloaded
    if learner.expert_parallel > 1 and learner.stage(workload.dtype) < 3:  # It loads all experts, and keeps its own.
        on_host = max(on_host, policy.parameters.total * WIDTHS[workload.dtype])

    tokens = rank_tokens(workload, learner, gpu_bytes)
    logits = min(LOGITS, tokens * policy.vocabulary * 4 * 4)  # Few tokens do not fill the head's chunks.
    return Estimate(
        engine_memory(policy, workload.dtype, workload.max_seq_len, tensor_parallel, gpu_bytes, engine_bits),
        learner_state=state + snapshot * snapshots_on_gpu + _RUNTIME,
        learner_activations=tokens * workload.token_bytes(learner) + logits,
        engine_host=streamed + tensor_parallel * _PROCESS,
        learner_host=on_host + _PROCESS,
    )
