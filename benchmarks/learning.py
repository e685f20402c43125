"""Held-out accuracy before and after each recipe, with its wall time and memory.

python -m benchmarks.learning [RECIPE ...]
"""

import sys
from pathlib import Path

from benchmarks.data import ROOT, write_workloads
from benchmarks.measure import INFLIGHT, run_recipe
from rl.runs.monitoring.display import score_text
from rl.runs.storage.files import read_lines


def main() -> None:
    for name in sys.argv[1:] or ("quickstart", "short", "ppo", "lora", "agent", "distill", "pandalm", "processbench"):
        workload = ROOT / "benchmarks" / "workloads" / f"{name}.yaml"
        if workload.exists():
            write_workloads()
        alarms: list[str] = []

        def read_alarms(folder: Path, alarms: list[str] = alarms) -> None:
            alarms += [event["text"] for event in read_lines(folder / "events.jsonl") if event["kind"] != "start"]

        run = run_recipe(INFLIGHT, str(workload) if workload.exists() else name, inspect=read_alarms)
        print(f"{name}: {run.wall_s:.0f} s in all, peak {run.peak_gib:.1f} GiB")
        for row in run.evals:
            print(f"  {row['env']} at step {row['step']} ({row['elapsed_s']:.0f} s): {score_text(row)}")
        print(f"  alarms: {alarms or None}", flush=True)


if __name__ == "__main__":
    main()
