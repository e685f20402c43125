"""Folders that are made once for each machine, such as unpacked images."""

import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rl.core.errors import InfrastructureError

NOBODY = 65534
_FORMAT = 1  # Raised when the same source must give another folder.
_WAIT_S = 4 * 3600  # Whoever holds a lock has a deadline of its own, which is usually far shorter.


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "inflight"
    return Path(os.environ.get("RL_CACHE") or default).expanduser().resolve() / "images"


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr((_FORMAT, parts)).encode()).hexdigest()[:24]


def stamps(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Changes when one of the files does, and costs no reading."""
    statuses = ((path, path.lstat()) for path in paths)
    return [(str(path), status.st_mode, status.st_size, status.st_mtime_ns) for path, status in statuses]


def walk(folder: Path) -> Iterator[Path]:
    """Everything below a folder, parents first. No link is followed."""
    for path in sorted(folder.iterdir()):
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from walk(path)


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keeps out this user's other processes and threads. The kernel frees the lock of one that dies."""
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with FileLock(cache_folder() / f"{name}.lock", timeout=_WAIT_S):
            yield
    except Timeout as error:
        raise InfrastructureError(f"Another process has held {error.lock_file} for {_WAIT_S} s. End it.") from error


def cached(name: str, fill: Callable[[Path], object]) -> Path:
    """The folder of this name. If there is none, `fill` gets an empty one, which takes the name once it is whole."""
    folder, partial = cache_folder() / name, cache_folder() / f"{name}.partial"
    if folder.is_dir():
        return folder
    with locked(name):
        if not folder.is_dir():
            remove_tree(partial)  # What a killed process left.
            partial.mkdir()
            try:
                partial.chmod(0o755)
                fill(partial)
                partial.rename(folder)
            finally:
                remove_tree(partial)
    return folder


def hand_over(folder: Path) -> None:
    """Gives a tree to the user who is root in a sandbox. That is the caller, unless the caller is root."""
    if os.geteuid() == 0:
        for path in (folder, *walk(folder)):
            os.lchown(path, NOBODY, NOBODY)


def remove_tree(path: Path) -> None:
    """Removes a file, a link or a folder, also where a folder forbids it."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    path.chmod(stat.S_IRWXU)
    for inner in walk(path):
        if inner.is_dir() and not inner.is_symlink():
            inner.chmod(stat.S_IRWXU)
    shutil.rmtree(path)
