"""A rough model of a step's time, which only ranks the layouts that fit.

Its constants are round figures for a node of H100s, and have not been measured. Only their ratios matter to a ranking,
so other cards use them too, and no time is ever shown to the user.
"""

import math
from dataclasses import dataclass

from rl.config.learner import LearnerConfig
from rl.learner.memory import WIDTHS, EngineMemory, Workload

_FLOPS = 400e12
_MEMORY_BYTES_S = 2.5e12
_NODE_BYTES_S, _NETWORK_BYTES_S = 200e9, 50e9
_LAYER_TRAINING_S = 2e-3  # Launching one layer's kernels, forward and backward.
_LAYER_DECODING_S, _LAYER_REDUCING_S = 4e-5, 2e-5  # The same for a decoding step, and its all-reduces.
_MOST_RUNNING = 1024  # vLLM's default for max_num_seqs.
_SIMPLER = 1.02  # Between layouts of like speed, the one with less machinery wins.


@dataclass(frozen=True)
class Batch:
    """A step's work. True lengths are unknown before a run, so replies are taken to reach half of their limit."""

    sequences: int
    groups: int
    prompt: float
    reply: float
    longest_reply: int
    updates: int = 1
    epochs: int = 1

    @classmethod
    def of_rows(cls, rows: int, max_seq_len: int) -> "Batch":
        return cls(rows, rows, 0, max_seq_len / 2, max_seq_len)

    @classmethod
    def of_episodes(cls, groups: int, group_size: int, max_new_tokens: int, max_seq_len: int) -> "Batch":
        prompt = (max_seq_len - max_new_tokens) / 4
        return cls(groups * group_size, groups, prompt, max_new_tokens / 2, max_new_tokens)

    @property
    def tokens(self) -> float:
        """A group's prompt is computed once."""
        return self.groups * self.prompt + self.sequences * self.reply


def is_on_one_node(group: int, ranks: int, per_node: int) -> bool:
    """For groups of this many neighbouring ranks, where the ranks fill one node after another."""
    return ranks <= per_node or per_node % group == 0


def training_s(workload: Workload, batch: Batch, learner: LearnerConfig, per_node: int) -> float:
    shape, width, stage = workload.policy, WIDTHS[workload.dtype], learner.stage(workload.dtype)
    sequence_parallel, expert_parallel = learner.sequence_parallel, learner.expert_parallel

    def link(group: int) -> float:
        return _NODE_BYTES_S if is_on_one_node(group, learner.ranks, per_node) else _NETWORK_BYTES_S

    # A replica takes whole sequences, so with few of them some replicas idle.
    sequences = math.ceil(batch.sequences / batch.updates / learner.replicas)
    tokens = sequences * batch.tokens / batch.sequences / sequence_parallel
    micro_batches = math.ceil(tokens / (learner.micro_batch_tokens or tokens))
    passes = 3 + learner.activation_checkpointing  # The backward pass costs two forward ones.

    context = batch.prompt + batch.reply / 2
    flops = 2 * shape.active_parameters + 4 * shape.caching_layers * shape.heads * shape.head_size * context
    seconds = passes * tokens * flops / _FLOPS + micro_batches * shape.layers * _LAYER_TRAINING_S

    attention = 2 * (shape.heads + max(shape.key_heads, sequence_parallel)) * shape.head_size
    routed = 2 * shape.active_experts * shape.hidden
    for group, size in ((sequence_parallel, attention), (expert_parallel, routed)):
        seconds += (passes - 1) * tokens * shape.layers * size * width * (1 - 1 / group) / link(group)

    def sharded(dense: int, experts: int) -> float:
        """The elements that a rank exchanges in one collective of ZeRO's."""
        holders = learner.ranks // expert_parallel
        return dense * (1 - 1 / learner.ranks) + experts / expert_parallel * (1 - 1 / holders)

    # From stage 2 on gradients are reduced after every micro-batch, and stage 3 also gathers the weights twice.
    traffic = 4 * sharded(workload.trained.dense, workload.trained.experts) * (micro_batches if stage >= 2 else 1)
    if stage == 3:
        traffic += 2 * width * sharded(shape.parameters.dense, shape.parameters.experts) * micro_batches
    seconds += traffic / link(learner.ranks)

    machinery = stage + math.log2(sequence_parallel * expert_parallel)
    return batch.updates * batch.epochs * seconds * _SIMPLER**machinery


@dataclass(frozen=True)
class Engines:
    """A stage's engines, with the bytes that each of their GPUs has for the KV cache."""

    count: int
    tensor_parallel: int
    memory: EngineMemory
    room: float


def sampling_s(workload: Workload, batch: Batch, engines: Engines, staleness: int) -> tuple[float, float]:
    """The time for a batch's worth of replies while the engines are busy, and for one reply of full length."""
    shape, tensor_parallel = workload.policy, engines.tensor_parallel
    cache = engines.memory.cache / workload.max_seq_len * (batch.prompt + batch.reply)
    offered = math.ceil((staleness + 1) * batch.sequences / engines.count)
    running = max(1.0, min(offered, _MOST_RUNNING, engines.room / max(cache, 1)))

    flops = 2 * shape.active_parameters / tensor_parallel
    layer_s = _LAYER_DECODING_S + _LAYER_REDUCING_S * math.log2(tensor_parallel)
    reduced = 4 * shape.layers * shape.hidden * WIDTHS[workload.dtype] * (1 - 1 / tensor_parallel)
    token_s = flops / _FLOPS + reduced / _NODE_BYTES_S
    # Each decoding step reads the weights, and the cache of every running sequence.
    step_s = (engines.memory.weights + running * cache) / _MEMORY_BYTES_S + running * token_s + shape.layers * layer_s

    busy_s = batch.sequences * batch.reply * step_s / running + batch.groups * batch.prompt * token_s
    return busy_s / engines.count * _SIMPLER ** math.log2(tensor_parallel), batch.longest_reply * step_s


def step_s(training: float, sampling: float, longest_reply: float, staleness: int, shares_gpus: bool) -> float:
    if staleness == 0:
        return training + max(sampling, longest_reply)
    busy = training + sampling if shares_gpus else max(training, sampling)
    # A group must be sampled and trained within staleness + 1 steps, or else the learner waits for it.
    return max(busy, (longest_reply + training) / (staleness + 1))
