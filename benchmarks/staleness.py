"""Learning curves of a tiny random model at several bounds on staleness, over three seeds.

python -m benchmarks.staleness
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.data import ROOT
from benchmarks.measure import INFLIGHT, run_recipe, workload
from tests.support import models

_BOUNDS, _SEEDS, _LAST = (0, 2, 8), (0, 1, 2), 10


def main() -> None:
    recipe = workload("tiny")
    figure, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    with tempfile.TemporaryDirectory() as scratch:
        model = models.save(Path(scratch))
        for bound in _BOUNDS:
            settings = (f"model={model}", f"rollout.max_staleness={bound}")
            runs = [run_recipe(INFLIGHT, recipe, *settings, f"seed={seed}").metrics for seed in _SEEDS]
            rewards, staleness = (
                np.array([[row[k] for row in run] for run in runs]) for k in ("reward", "staleness_mean")
            )
            steps, ends = np.arange(1, rewards.shape[1] + 1), rewards[:, -_LAST:].mean(axis=1)
            axes.plot(steps, rewards.mean(axis=0), label=f"max_staleness {bound}")
            axes.fill_between(steps, rewards.min(axis=0), rewards.max(axis=0), alpha=0.2)
            print(
                f"max_staleness {bound}: mean staleness {staleness.mean():.1f}, reward of the last {_LAST} steps "
                f"{ends.mean():.2f} ({ends.min():.2f} to {ends.max():.2f})",
                flush=True,
            )
    axes.set(xlabel="step", ylabel="training reward")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs" / "staleness.png", dpi=110)


if __name__ == "__main__":
    main()
