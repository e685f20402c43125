"""Step time of SFT and DPO here and in TRL, which gets the better of two sizes of pass.

python -m benchmarks.rows_versus_trl [sft] [dpo]
"""

import sys
from collections import defaultdict
from statistics import fmean, median

from benchmarks.data import ROOT, write_workloads
from benchmarks.measure import INFLIGHT, rounds, run_recipe, spread, workload

_SIDES = {"Inflight": INFLIGHT} | {f"TRL, {n} a pass": ("benchmarks.trl_rows_peer", str(n)) for n in (1, 8)}


def main() -> None:
    write_workloads()
    for use in sys.argv[1:] or ("sft", "dpo"):
        stage = f"stages.rows={{use: {use}, train: {ROOT}/runs/benchmark-data/pandalm.jsonl, batch_size: 8}}"
        times = defaultdict(list)
        for _ in rounds():
            for side, system in _SIDES.items():
                steps = run_recipe(system, workload("rows"), stage, "device=cpu").metrics
                times[side].append(fmean(row["step_s"] for row in steps[1:]))
        best = min(median(values) for side, values in times.items() if side != "Inflight")
        for side, values in times.items():
            print(f"{use}, {side}: {spread(values)} s a step, {best / median(values):.2f}x TRL's best", flush=True)


if __name__ == "__main__":
    main()
