"""Running a command, and watching its time and memory."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.data import ROOT
from rl.runs.files import read_lines

INFLIGHT, TRL = ("rl", "train"), ("benchmarks.trl_peer",)
_TIMEOUT_S = 4 * 3600


@dataclass
class Measured:
    wall_s: float
    peak_gib: float
    """The resident memory of all its processes added up, so shared pages count more than once."""
    metrics: list[dict[str, Any]]
    evals: list[dict[str, Any]]


def run_recipe(system: tuple[str, ...], recipe: str, *overrides: str) -> Measured:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        run, began, peak = Path(scratch) / "run", time.monotonic(), 0
        command = [sys.executable, "-m", *system, recipe, *overrides, f"run_dir={run}"]
        process = psutil.Popen(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            if time.monotonic() - began > _TIMEOUT_S:
                process.kill()
            with suppress(psutil.NoSuchProcess):  # One ended while it was being looked at.
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            time.sleep(1)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()[-4000:]}")
        logs = (list(read_lines(run / name)) for name in ("metrics.jsonl", "evals.jsonl"))
        return Measured(time.monotonic() - began, peak / 2**30, *logs)
