"""A process that runs synchronous graders on its main thread, so that signals work and it can be killed.

It reads pickled requests from its parent on standard input, and answers on standard output.
"""

import ctypes
import os
import pickle
import signal
import struct
import sys
import time
from typing import Any, BinaryIO

from rl.core.errors import describe, refuse_breakpoint
from rl.core.secrets import ScrubbedFile, hide
from rl.rollout.grading.verdict import call_grader

HEADER = struct.Struct("<Q")
_PR_SET_PDEATHSIG = 1


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return HEADER.pack(len(data)) + data


def _read(pipe: BinaryIO) -> Any:
    header = pipe.read(HEADER.size)
    return pickle.loads(pipe.read(HEADER.unpack(header)[0])) if header else None


def main() -> None:
    # A grader in the middle of a long computation would not notice that its pipe had closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Keep the pipes private: graders print, and some read standard input.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(message: object) -> None:
        answers.write(frame(message))
        answers.flush()

    sys.path[:], plugins, secrets = _read(requests)
    hide(secrets)
    sys.stdout = sys.stderr = ScrubbedFile(2)
    if "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = refuse_breakpoint
    try:
        graders = {key: plugin.build() for key, plugin in plugins.items()}
    except Exception as error:
        answer(describe(error))
        return
    answer(None)
    while request := _read(requests):
        began = time.perf_counter()
        answer((call_grader(graders[request[0]], request[1]), time.perf_counter() - began))


if __name__ == "__main__":
    main()
