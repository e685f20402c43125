"""The training step's share of the processor's matmul peak, at SmolLM2-135M's shape. Needs only torch and transformers.

python -m benchmarks.learner [float32 | bfloat16]

For a GPU, see `benchmarks.gpu_check`.
"""

import sys
from statistics import median

import torch

from benchmarks.synthetic import Adam, PolicyGradient, config_of, random_groups, random_model, useful_flops
from benchmarks.timing import matmul_peak, peak_bytes, seconds
from rl.core.heap import reuse_freed_memory
from rl.learner.fast_paths import speed_up
from rl.learner.memory import token_budget
from rl.learner.scorer import Scorer
from rl.learner.step import Division, accumulate


def main(dtype: str = "float32") -> None:
    reuse_freed_memory()
    device, config = torch.device("cpu"), config_of("SmolLM2-135M")
    model = random_model(config, device, getattr(torch, dtype))
    scorer, sequences = Scorer(model), random_groups(4, 8, 96, 96, config.vocab_size)
    division = Division(token_budget(config, dtype, None), scorer.choose_attention() is None)
    speed_up(scorer, device, compiles=False)
    optimizer = Adam(scorer, 1e-6)

    def step() -> None:
        accumulate(scorer, sequences, PolicyGradient(), optimizer.backward, division)
        optimizer.step()

    step()
    flops, times, shares = useful_flops(model, sequences), [], []
    for _ in range(3):  # The peak is taken beside each step, since a shared machine's speed drifts.
        peak = matmul_peak(2048, device, model.dtype)
        times.append(seconds(step, device))
        shares.append(flops / times[-1] / peak)
    tokens = sum(len(path.ids) for sequence in sequences for path in sequence.paths)
    print(
        f"learner in {dtype}: {median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}) of a matmul peak of "
        f"{peak / 1e9:,.0f} GFLOP/s; {tokens / median(times):,.0f} tokens of episodes a second; "
        f"peak {peak_bytes(device) / 2**30:.1f} GiB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
