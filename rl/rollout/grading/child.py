"""A process that runs synchronous graders on its main thread, so that signals work and it can be killed.

It reads pickled requests from its parent on standard input, and answers on standard output. Its argument is the
descriptor of a pipe that its parent holds open.
"""

import ctypes
import fcntl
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


def frame(data: bytes) -> bytes:
    return HEADER.pack(len(data)) + data


def _read(pipe: BinaryIO) -> Any:
    header = pipe.read(HEADER.size)
    return pickle.loads(pipe.read(HEADER.unpack(header)[0])) if header else None


def _die_with_parent(lifeline: int) -> None:
    """The kernel does the killing, because a grader in the middle of a long computation would notice nothing."""
    # When the pipe closes, this process's whole group is killed, with the programs that graders started.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    # A fork of the parent can keep the pipe open.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    _die_with_parent(int(sys.argv.pop()))
    # Keep the pipes private: graders print, and some read standard input.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(message: object) -> None:
        answers.write(frame(pickle.dumps(message)))
        answers.flush()

    sys.path[:], plugins, secrets = _read(requests)
    hide(secrets)
    sys.stdout = sys.stderr = ScrubbedFile(2)
    if "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = refuse_breakpoint
    try:
        # Unpickling imports the user's modules, so it waits until the path and the log are ready.
        graders = {key: plugin.build() for key, plugin in pickle.loads(plugins).items()}
    except Exception as error:
        answer(describe(error))
        return
    answer(None)
    while request := _read(requests):
        began = time.perf_counter()
        answer((call_grader(graders[request[0]], request[1]), time.perf_counter() - began))


if __name__ == "__main__":
    main()
