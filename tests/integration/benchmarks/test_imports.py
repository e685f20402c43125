"""Benchmarks take too long to run here, but a rename must not stop one from starting."""

import subprocess
import sys

from tests.support.helpers import ROOT


def test_every_benchmark_can_be_imported():
    names = [f"benchmarks.{path.stem}" for path in sorted(ROOT.glob("benchmarks/[!_]*.py"))]
    names += [f"benchmarks.{path.parent.name}.__main__" for path in sorted(ROOT.glob("benchmarks/*/__main__.py"))]
    # In a process of its own, since these imports set environment variables such as CUDA_VISIBLE_DEVICES.
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
