"""1,000 steps on a tiny model while 200 actors are killed at random. It fails if anything is lost, or keeps growing.

python -m benchmarks.soak [SEED [KILLS]]
"""

import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.measure import workload
from tests.support import models
from tests.support.runs import Started, assert_accounted, events, rows, strike

_STEPS, _KILLS = 1000, 200
_ACTORS = ("engine-0", "engine-1", "env-0", "grader-0", "writer-0", "learner-0")
_SETTINGS = (
    f"steps={_STEPS}",
    "rollout.engines=2",
    "learner.lr=1e-5",
    "checkpoint.every=10",
    "envs.arithmetic.max_tasks=200",
)
_GROWTH = 1.15


def _size(folder: Path) -> float:
    total = 0
    for parent, _, names in os.walk(folder):  # Unlike `rglob`, it bears a folder that is pruned meanwhile.
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total / 1e6


def main() -> None:
    chance = random.Random(int(sys.argv[1]) if sys.argv[1:] else 0)
    kills = int(sys.argv[2]) if sys.argv[2:] else _KILLS
    due = sorted(chance.sample(range(60, _STEPS - 60), kills))
    samples: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as scratch:
        run, began = Path(scratch) / "run", time.monotonic()
        model = models.save(Path(scratch) / "model")
        command = [
            sys.executable,
            "-m",
            "rl",
            "train",
            workload("tiny"),
            f"model={model}",
            f"run_dir={run}",
            *_SETTINGS,
        ]
        with Started(command, scratch) as started:
            while started.process.poll() is None:
                time.sleep(chance.uniform(0.2, 0.8))  # So that a kill falls anywhere in a step.
                last = (rows(run, "metrics") or [{"step": 0}])[-1]
                with suppress(psutil.NoSuchProcess, ProcessLookupError):  # It is still being replaced.
                    if due and last["step"] >= due[0] and len(events(run, "restart")) == kills - len(due):
                        strike(run, chance.choice(_ACTORS))
                        due.pop(0)
                    elif last.get("engines") == 2:
                        memory = sum(process.memory_info().rss for process in started.processes()) / 1e6
                        driver = psutil.Process(started.process.pid).memory_info().rss / 1e6
                        sizes = {"memory": memory, "driver's memory": driver, "checkpoints": _size(run / "checkpoints")}
                        samples.append({"step": last["step"], **sizes})
            if started.process.returncode or due or started.processes():
                sys.exit(f"It failed, left a process, or had {len(due)} kills to go:\n{started.output[-4000:]}")
        tasks = int(started.output.split("arithmetic: ")[1].split()[0])
        outcomes = Counter(line["outcome"] for line in assert_accounted(run, _STEPS, tasks))
        victims = Counter(event["actor"].partition("-")[0] for event in events(run, "restart"))
        print(f"{_STEPS} steps in {time.monotonic() - began:.0f} s; draws {dict(outcomes)}; restarts {dict(victims)}")
        print(f"  records {_size(run) - _size(run / 'checkpoints') - _size(run / 'model'):.1f} MB")
    for key in ("memory", "driver's memory", "checkpoints"):
        early, late = (median(s[key] for s in samples if low < s["step"] <= low + 40) for low in (20, _STEPS - 41))
        print(f"  {key}: {early:,.1f} MB near the start, {late:,.1f} MB near the end")
        if late > _GROWTH * early:
            sys.exit(f"The {key} grew.")


if __name__ == "__main__":
    main()
