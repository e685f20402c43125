"""Step time here and in TRL, on the same workload, in turns.

python -m benchmarks.versus_trl [--rounds N]
"""

import argparse
from statistics import fmean, median

from benchmarks.data import ROOT, write_workloads
from benchmarks.measure import INFLIGHT, TRL, run_recipe

# The first steps warm up and spend the groups that were sampled ahead. In the last, no more are sampled.
_WARM_UP, _STEADY, _WIND_DOWN = 2, 10, 3
_TRL_WARM_UP, _TRL_STEADY = 1, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    write_workloads()
    recipe = str(ROOT / "benchmarks" / "workloads" / "short.yaml")
    sides = {
        "Inflight": (INFLIGHT, _WARM_UP, _STEADY, _WIND_DOWN),
        "TRL": (TRL, _TRL_WARM_UP, _TRL_STEADY, 0),
    }
    times: dict[str, list[float]] = {name: [] for name in sides}
    peaks = dict.fromkeys(sides, 0.0)
    for _ in range(arguments.rounds):
        for name, (system, warm_up, steady, wind_down) in sides.items():
            run = run_recipe(system, recipe, f"steps={warm_up + steady + wind_down}", "eval.tasks=0", "device=cpu")
            times[name].append(fmean(row["step_s"] for row in run.metrics[warm_up : warm_up + steady]))
            peaks[name] = max(peaks[name], run.peak_gib)
    for name, values in times.items():
        spread = f"{min(values):.2f} to {max(values):.2f}"
        print(f"{name:9} {median(values):6.2f} s a step ({spread}), peak {peaks[name]:.1f} GiB")
    print(f"Inflight is {median(times['TRL']) / median(times['Inflight']):.1f} times as fast.")


if __name__ == "__main__":
    main()
