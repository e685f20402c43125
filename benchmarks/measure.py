"""Running a command, and watching its time and memory."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.data import ROOT
from rl.runs.storage.files import read_lines

INFLIGHT, TRL = ("rl", "train"), ("benchmarks.trl_peer",)
_TIMEOUT_S = 4 * 3600


@dataclass
class Measured:
    wall_s: float
    peak_gib: float
    """The resident memory of all its processes added up, so shared pages count more than once."""
    metrics: list[dict[str, Any]]
    evals: list[dict[str, Any]]


def run_recipe(
    system: tuple[str, ...],
    recipe: str,
    *overrides: str,
    until: Callable[[Measured], bool] | None = None,
    inspect: Callable[[Path], None] | None = None,
    checkout: Path = ROOT,
) -> Measured:
    """Runs it to its end, or interrupts it once `until` holds. `inspect` gets the folder of a finished run."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        run, began, peak = Path(scratch) / "run", time.monotonic(), 0
        command = [sys.executable, "-m", *system, recipe, *overrides, f"run_dir={run}"]
        variables = os.environ | {"PYTHONPATH": str(checkout)}
        process = psutil.Popen(command, cwd=checkout, env=variables, stdout=output, stderr=subprocess.STDOUT)

        def so_far() -> Measured:
            logs = (list(read_lines(run / name)) for name in ("metrics.jsonl", "evals.jsonl"))
            return Measured(time.monotonic() - began, peak / 2**30, *logs)

        while process.poll() is None:
            if until and until(enough := so_far()):
                while process.poll() is None:  # The second signal ends a run without saving.
                    process.terminate()
                    time.sleep(0.2 if time.monotonic() - began < enough.wall_s + 0.3 else 5)
                return enough
            if time.monotonic() - began > _TIMEOUT_S:
                process.kill()
            with suppress(psutil.NoSuchProcess):  # One ended while it was being looked at.
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            time.sleep(1)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()[-4000:]}")
        if inspect:
            inspect(run)
        return so_far()


def workload(name: str) -> str:
    return str(ROOT / "benchmarks" / "workloads" / f"{name}.yaml")


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, and the range."""
    ends = f" ({min(values):,.{digits}f} to {max(values):,.{digits}f})" if len(values) > 1 else ""
    return f"{median(values):,.{digits}f}{ends}"


def rounds(default: int = 3) -> range:
    return range(int(os.environ.get("ROUNDS", default)))
