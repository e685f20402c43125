"""Asynchronous against synchronous training, in an environment that waits on long-tailed delays.

python -m benchmarks.overlap
"""

import tempfile
from pathlib import Path
from statistics import fmean, median

from benchmarks.data import ROOT
from benchmarks.measure import INFLIGHT, rounds, run_recipe, spread, workload
from tests.support import models

_WARM_UP, _STEADY = 10, 30


def main() -> None:
    times: dict[int, list[float]] = {0: [], 8: []}
    with tempfile.TemporaryDirectory() as scratch:
        waiting = f"envs.arithmetic.use={ROOT / 'benchmarks/workloads/rewards.py'}:Waiting"
        settings = (f"model={models.save(Path(scratch))}", waiting, "steps=1000")
        for _ in rounds():
            for bound, values in times.items():
                run = run_recipe(
                    INFLIGHT,
                    workload("tiny"),
                    *settings,
                    f"rollout.max_staleness={bound}",
                    until=lambda run: len(run.metrics) >= _WARM_UP + _STEADY,
                )
                values.append(fmean(row["step_s"] for row in run.metrics[_WARM_UP:]))
    print(
        f"overlap: {spread(times[8])} s a step at max_staleness 8, and {spread(times[0])} at 0: "
        f"{median(times[0]) / median(times[8]):.1f} times as fast"
    )


if __name__ == "__main__":
    main()
