"""An update of 1 GB with 3% changed, from two ranks to an engine's verified buffer, here and in the baseline.

python -m benchmarks.update
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.baseline import COMMIT, baseline
from benchmarks.data import ROOT
from benchmarks.measure import rounds, spread

_WAYS: dict[str, dict[str, Any]] = {
    "on one node": {},
    "over TCP": {"shared_memory": False},
    "over TCP, always as deltas": {"deltas": "always"},
}


def _seconds(checkout: Path, settings: dict[str, Any]) -> float:
    command = [sys.executable, "-P", ROOT / "benchmarks" / "update_once.py", json.dumps(settings)]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}, timeout=900))


def main() -> None:
    times: dict[str, list[float]] = {way: [] for way in (COMMIT, *_WAYS)}
    with baseline() as before:
        for _ in rounds():
            times[COMMIT].append(_seconds(before, {}))
            for way, settings in _WAYS.items():
                times[way].append(_seconds(ROOT, settings))
    for way, seconds in times.items():
        print(f"update, {way}: {spread(seconds)} s, {median(times[COMMIT]) / median(seconds):.1f} times as fast")


if __name__ == "__main__":
    main()
