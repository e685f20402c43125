"""The training step's share of the machine's matmul peak, on a random model. Needs no Ray, vLLM, DeepSpeed or hub.

python -m benchmarks.learner

On a GPU the model has the shape of Qwen3-0.6B, in bfloat16. On a CPU it has that of SmolLM2-135M, in float32.
"""

import resource
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers

from rl.algorithms.credit import weigh
from rl.algorithms.objective import PolicyObjective
from rl.config.schema import LearnerConfig
from rl.core.model import heads_of
from rl.core.plugins import Plugin
from rl.core.sequences import Path, Sequence
from rl.learner.memory import reuse_freed_memory, token_budget
from rl.learner.scorer import Scorer
from rl.learner.step import Division, accumulate
from rl.learner.tree import build_tree

GRPO = PolicyObjective(Plugin("loss", "rl.algorithms.losses:clipped"))
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
# The model's type and sizes; then groups, their size, and the tokens of a prompt and of a reply.
_SETUPS = {
    "cpu": ("llama", (576, 1536, 30, 9, 3, 64, 49152), (4, 8, 96, 96)),
    "cuda": ("qwen3", (1024, 3072, 28, 16, 8, 128, 151936), (8, 8, 1024, 1024)),
}


def random_groups(groups: int, size: int, prompt: int, reply: int, vocabulary: int) -> list[Sequence]:
    """Episodes that share their group's prompt and nothing else. All have an advantage."""
    random, sequences = np.random.default_rng(0), []
    for context in random.integers(vocabulary, size=(groups, prompt), dtype=np.int32):
        for sampled in random.integers(vocabulary, size=(size, reply), dtype=np.int32):
            sequences.append(Sequence([Path(np.append(context, sampled), np.arange(prompt, prompt + reply))]))
            sequences[-1].fill("advantages", random.normal())
            sequences[-1].fill("sampling_logprobs", -np.log(vocabulary))
    return weigh(sequences)


def useful_flops(model: Any, sequences: list[Sequence]) -> float:
    """Of distinct tree nodes and trained logits, forward and backward, without padding or recomputation."""
    tree, config = build_tree([path for sequence in sequences for path in sequence.paths]), model.config
    layers = sum(parameter.numel() for parameter in model.base_model.layers.parameters() if parameter.dim() == 2)
    heads, _, size = heads_of(config)
    attention = 2 * heads * size * config.num_hidden_layers * int((tree.positions + 1).sum())
    return 6.0 * (layers * len(tree) + config.hidden_size * config.vocab_size * len(set(tree.predictors)) + attention)


def _seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def main() -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    kind, sizes, batch = _SETUPS[device]
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=True, **dict(zip(_KEYS, sizes, strict=True)))
    reuse_freed_memory()
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device)
    scorer, sequences = Scorer(model), random_groups(*batch, config.vocab_size)
    memory = torch.cuda.get_device_properties(0).total_memory if device == "cuda" else None
    budget = token_budget(config, LearnerConfig(), str(dtype).removeprefix("torch."), memory)
    division = Division(budget, scorer.choose_attention() is None)
    optimizer = torch.optim.AdamW(scorer.parameters(), 1e-6, fused=True)
    square = torch.randn((8192 if device == "cuda" else 2048,) * 2, device=device, dtype=dtype)

    def step() -> None:
        accumulate(scorer, sequences, GRPO, lambda loss, _: loss.backward(), division)
        torch.nn.utils.clip_grad_norm_(scorer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()
    flops, times, shares = useful_flops(model, sequences), [], []
    for _ in range(3):  # The peak is taken beside each step, since a shared machine's speed drifts.
        peak = 2 * len(square) ** 3 / min(_seconds(lambda: square @ square) for _ in range(9))
        times.append(_seconds(step))
        shares.append(flops / times[-1] / peak)
    tokens = sum(len(path.ids) for sequence in sequences for path in sequence.paths)
    held = torch.cuda.max_memory_allocated() if memory else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"learner on {device}: {median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}) of a matmul peak of "
        f"{peak / 1e9:,.0f} GFLOP/s; {tokens / median(times):,.0f} tokens of episodes a second; "
        f"peak {held / 2**30:.1f} GiB"
    )


if __name__ == "__main__":
    main()
