"""How the learner's time and memory grow with the tokens in a step.

python -m benchmarks.scaling
"""

import resource
import time
from statistics import median

from benchmarks.synthetic import random_groups
from rl.algorithms.objective import PolicyObjective
from rl.config.learner import LearnerConfig
from rl.core.plugins import Plugin
from rl.learner.rank import LearnerRank, LearnerSpec
from rl.models.files import ModelFiles
from tests.support.helpers import SECRET, in_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GRPO = PolicyObjective(Plugin("loss", "rl.algorithms.losses:clipped"))


class Timed(LearnerRank):
    def __init__(self) -> None:
        super().__init__("127.0.0.1", SECRET)
        spec = LearnerSpec(
            ModelFiles.find(MODEL), LearnerConfig(micro_batch_tokens=320)
        )  # A group to each micro-batch.
        self.join(spec, self.open(), 0)
        self.build(spec)

    def measure(self, groups: int) -> tuple[float, float, float]:
        """Tokens computed, seconds, and this process's peak GiB so far."""
        sequences, began = random_groups(groups, 8, 64, 32, self._model.config.vocab_size), time.perf_counter()
        sums, _ = self.update(sequences, _GRPO, {"policy": 1e-6})
        return sums["nodes"], time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    with in_process(Timed) as learner:
        learner.measure(2)  # The optimizer makes its state at the first update.
        small = [learner.measure(2) for _ in range(2)]
        large = learner.measure(20)
        after = learner.measure(2)
    base = (small[0][0], median(run[1] for run in [*small, after]), small[-1][2])
    for tokens, seconds, peak in (base, large):
        print(f"{tokens:6,} tokens: {seconds:5.1f} s, peak {peak:.2f} GiB")
    tokens, seconds, peak = (more / less for more, less in zip(large, base, strict=True))
    print(f"{tokens:.1f} times the tokens take {seconds:.1f} times as long, and {peak:.2f} times the memory.")


if __name__ == "__main__":
    main()
