"""Calling a function in a new interpreter.

`multiprocessing` would run the caller's script again there, and cannot send what a notebook defines.
"""

import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from rl.core.errors import RunError, UserError

T = TypeVar("T")


def in_new_process(what: str, function: Callable[..., T], *arguments: Any) -> T:
    """The function must have deadlines of its own. `what` says what it does, for the error if its process dies."""
    with tempfile.TemporaryDirectory(prefix="rl-call-") as folder:
        call, outcome = Path(folder, "call"), Path(folder, "outcome")
        call.write_bytes(cloudpickle.dumps((function, arguments)))
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path)}
        status = subprocess.run([sys.executable, "-P", "-m", __name__, call, outcome], env=variables).returncode
        if not outcome.exists():
            raise RunError(f"The process that {what} ended with status {status}, perhaps for lack of memory.")
        result, error = cloudpickle.loads(outcome.read_bytes())
    if error:
        raise error
    return result


def _main(call: Path, outcome: Path) -> None:
    result, error = None, None
    try:
        function, arguments = cloudpickle.loads(call.read_bytes())
        result = function(*arguments)
    except (UserError, RunError, KeyboardInterrupt) as known:
        error = known
    except Exception:
        error = RunError(traceback.format_exc().rstrip())
    outcome.write_bytes(cloudpickle.dumps((result, error)))


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
