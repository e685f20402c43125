"""A cap on concurrency across one user's processes on a machine. The kernel frees a dead holder's lock."""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import lock_descriptor

from rl.core.errors import InfrastructureError

_RETRY_S = 0.01
_TRIED = 32  # Locks in a round, of which there may be thousands.


@contextmanager
def slot(
    name: str, count: int, timeout_s: float, option: str, gave_up: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    folder, deadline = _folder(), time.monotonic() + timeout_s
    while time.monotonic() < deadline and not gave_up():
        for index in random.SystemRandom().sample(range(count), min(count, _TRIED)):
            with (folder / f"{name}-{index}").open("w") as lock:
                if lock_descriptor(lock.fileno(), blocking=False):
                    yield
                    return
        time.sleep(_RETRY_S * max(1, min(count, _TRIED) // 2))
    raise InfrastructureError(
        f"No sandbox came free in {timeout_s:g} s. Raise the sandbox's {option} ({count}) or queue_timeout_s."
    )


def _folder() -> Path:
    # Not TMPDIR, which schedulers set for each job, often on a disk that machines share.
    folder = Path(f"/tmp/inflight-sandbox-{os.geteuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise InfrastructureError(f"The sandbox needs {folder} for its locks: {error}") from error
    if folder.lstat().st_uid != os.geteuid():
        raise InfrastructureError(f"{folder} belongs to another user. Have it removed.")
    return folder
