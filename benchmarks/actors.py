"""Episodes a second through the real driver, workers, grader processes and run folder, with an instant model.

python -m benchmarks.actors [key=value ...]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.measure import rounds, run_recipe, spread, workload
from tests.support import models

_SETTINGS = ("steps=30", "algorithm.groups_per_step=64", "rollout.max_new_tokens=16", "checkpoint.every=0")


def main() -> None:
    speeds = []
    with tempfile.TemporaryDirectory() as scratch:
        model = f"model={models.save(Path(scratch))}"
        for _ in rounds():
            steps = run_recipe(("benchmarks.instant",), workload("tiny"), model, *_SETTINGS, *sys.argv[1:]).metrics
            first, last = steps[4], steps[-5]
            speeds.append(sum(row["episodes"] for row in steps[5:-4]) / (last["elapsed_s"] - first["elapsed_s"]))
    print(f"actors: {spread(speeds, 0)} episodes a second")


if __name__ == "__main__":
    main()
