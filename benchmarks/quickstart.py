"""The quickstart's whole time, and the share of it before the first step ends, here and in the baseline, in turns.

python -m benchmarks.quickstart
"""

from statistics import median

from benchmarks.baseline import COMMIT, baseline
from benchmarks.data import ROOT
from benchmarks.measure import INFLIGHT, Measured, rounds, run_recipe, spread


def main() -> None:
    runs: dict[str, list[Measured]] = {COMMIT: [], "now": []}
    with baseline() as before:
        for _ in rounds():
            for name, checkout in ((COMMIT, before), ("now", ROOT)):
                runs[name].append(run_recipe(INFLIGHT, "quickstart", "device=cpu", checkout=checkout))
    for name, own in runs.items():
        ratio = median(run.wall_s for run in own) / median(run.wall_s for run in runs[COMMIT])
        print(
            f"quickstart, {name}: {spread([run.wall_s for run in own], 0)} s, {ratio:.2f} of the baseline; step 1 ends "
            f"after {spread([run.metrics[0]['elapsed_s'] / run.wall_s for run in own])} of it; held-out accuracy "
            f"{own[0].evals[0]['score']:.3f} to {spread([run.evals[-1]['score'] for run in own], 3)}; "
            f"peak {max(run.peak_gib for run in own):.1f} GiB"
        )


if __name__ == "__main__":
    main()
