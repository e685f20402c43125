"""`r1-mini`, killed during its second stage and resumed.

python -m benchmarks.chain [FOLDER]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rl.runs.folder import RunFolder

_KILL_AT = 6  # One step after a checkpoint.


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        top, began = RunFolder(Path([*sys.argv[1:], f"{scratch}/run"][0])), time.monotonic()
        first, second = (RunFolder(top.path / "stages" / name) for name in ("cold-start", "grpo"))
        command = [sys.executable, "-m", "rl", "train", "r1-mini", f"run_dir={top.path}"]
        with subprocess.Popen(command) as process:
            while len(second.rows("metrics")) < _KILL_AT:
                if process.poll() is not None:
                    sys.exit("It ended before it could be killed.")
                time.sleep(0.5)
            process.kill()
        result = first.info()["result"]
        subprocess.run(command, check=True, timeout=4 * 3600)
        evals = top.rows("evals")
        print(
            f"{evals[0]['score']:.3f} to {evals[-1]['score']:.3f} in {time.monotonic() - began:.0f} s, with the kill."
        )
        print(f"The first stage was {'kept' if first.info()['result'] == result else 'RUN AGAIN'}.")


if __name__ == "__main__":
    main()
