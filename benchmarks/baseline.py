"""An earlier commit of this project, to measure against."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.data import ROOT

COMMIT = os.environ.get("BASELINE", "466f00b")


@contextmanager
def baseline() -> Iterator[Path]:
    """A folder with its files. It runs on this environment's libraries."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"Skipped: this checkout lacks the commit {COMMIT}. Fetch it, or name another in BASELINE.")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", "rl"], cwd=folder, check=True)
        yield Path(folder)
