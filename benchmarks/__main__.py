"""Runs every comparison, or those named, one at a time. ROUNDS in the environment sets the repeats (3).

python -m benchmarks [NAME ...]
"""

import subprocess
import sys

SPEED = (
    "versus_trl",
    "rows_versus_trl",
    "learner",
    "sampling",
    "overlap",
    "deltas",
    "update",
    "quickstart",
    "actors",
    "driver",
    "agent_episodes",
    "simulation",
    "scaling",
    "slow_tools",
)
OTHERS = (
    "learning",
    "chain",
    "live",
    "staleness",
    "soak",
    "report",
    "intervals",
    "graders",
    "code_grader",
    "million_rows",
)

if unknown := set(sys.argv[1:]) - {*SPEED, *OTHERS}:
    sys.exit(f"There is no benchmark named {unknown.pop()}. Choose from: {', '.join((*SPEED, *OTHERS))}.")
failed = [
    name for name in sys.argv[1:] or SPEED if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode
]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
