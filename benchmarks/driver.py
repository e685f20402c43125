"""The driver's CPU time for each episode, on Ray, with an instant engine and learner.

python -m benchmarks.driver [--checkout FOLDER] [TOKENS ...]

It counts all of the driver's threads, Ray's among them. `--checkout` measures another commit's working tree.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.data import ROOT
from benchmarks.measure import rounds, spread, workload
from tests.support import models

_GROUPS, _GROUP_SIZE = 64, 8
_WARM_UP_STEPS = 2
_TIMEOUT_S = 1800


def measure(checkout: Path, model: Path, tokens: int, steps: int) -> tuple[float, float]:
    """Microseconds for each episode, and episodes a second, in steps during which sampling goes on at its full rate."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        metrics = Path(scratch) / "run" / "metrics.jsonl"
        settings = (
            f"model={model}",
            f"run_dir={metrics.parent}",
            f"steps={_WARM_UP_STEPS + steps + 2}",
            f"algorithm={{groups_per_step: {_GROUPS}, group_size: {_GROUP_SIZE}}}",
            f"rollout={{max_new_tokens: {tokens}, max_seq_len: {tokens + 128}, max_staleness: 1}}",
            "checkpoint.every=0",
        )
        command = [sys.executable, "-m", "benchmarks.instant", workload("tiny"), *settings]
        variables = os.environ | {"PYTHONPATH": str(checkout)}
        driver = psutil.Popen(command, cwd=checkout, env=variables, stdout=output, stderr=subprocess.STDOUT)
        deadline = time.monotonic() + _TIMEOUT_S

        def after_step(step: int) -> tuple[float, float]:
            while not metrics.exists() or metrics.read_bytes().count(b"\n") < step:
                if driver.poll() is not None or time.monotonic() > deadline:
                    driver.terminate()
                    output.seek(0)
                    sys.exit(f"{' '.join(command)} failed:\n{output.read()[-4000:]}")
                time.sleep(0.01)
            times = driver.cpu_times()
            return times.user + times.system, time.monotonic()

        (cpu_before, began), (cpu_after, ended) = after_step(_WARM_UP_STEPS), after_step(_WARM_UP_STEPS + steps)
        driver.wait(_TIMEOUT_S)
    episodes = steps * _GROUPS * _GROUP_SIZE
    return 1e6 * (cpu_after - cpu_before) / episodes, episodes / (ended - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=int, nargs="*", default=[16, 8192])
    parser.add_argument("--checkout", type=Path, default=ROOT)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = models.save(Path(scratch), max_position_embeddings=2 * max(arguments.tokens) + 256)
        for tokens in arguments.tokens:
            steps = 20 if tokens < 1000 else 5
            costs, rates = zip(*(measure(arguments.checkout, model, tokens, steps) for _ in rounds()), strict=True)
            print(
                f"driver, {tokens} tokens: {spread(costs, 0)} µs of CPU for each episode, so at most "
                f"{spread([tokens / cost for cost in costs])} million tokens a second. "
                f"This machine made {spread(rates, 0)} episodes a second.",
                flush=True,
            )


if __name__ == "__main__":
    main()
