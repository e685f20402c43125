"""The parts of bubblewrap's command line: what a sandbox sees of this machine, and as whom it runs."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rl.core.errors import InfrastructureError
from rl.sandbox import seccomp
from rl.sandbox.cache import NOBODY

# Not all of /usr, /usr/local or the interpreter's prefix: projects are kept in such places too.
_SYSTEM = (
    *(f"{top}/{name}" for top in ("", "/usr") for name in ("bin", "sbin", "lib", "lib64")),
    *("/usr/libexec", "/usr/include", "/usr/share", "/usr/local/bin", "/usr/local/lib"),
    *("/etc/alternatives", "/etc/ld.so.cache"),
)
_OF_INTERPRETER = ("bin", "lib", "lib64", "pyvenv.cfg")


def isolation(share_network: bool, shared_memory: int) -> list[str]:
    """What every workspace has. It follows the mount of the root, if there is one."""
    arguments = [
        *("--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1", "--hostname", "sandbox"),
        *("--proc", "/proc", "--dev", "/dev", "--size", str(shared_memory), "--tmpfs", "/dev/shm"),
        *("--remount-ro", "/dev"),  # It is a folder in memory, with no bound on its size.
    ]
    return [*arguments, "--share-net"] if share_network else arguments


@contextmanager
def seccomp_rules(as_root: bool = False) -> Iterator[int]:
    """A descriptor for --seccomp."""
    with open(os.memfd_create("seccomp"), "w+b", buffering=0) as rules:
        rules.write(seccomp.program(as_root))
        rules.seek(0)
        yield rules.fileno()


def find(program: str) -> str:
    if not (path := shutil.which(program)):
        raise InfrastructureError(f"{program} is not on the PATH.")
    return os.path.realpath(path)


def visible_paths() -> list[Path]:
    prefixes, link = {Path(sys.prefix), Path(sys.base_prefix)}, Path(sys.executable)
    while link.is_symlink():
        link = Path(os.path.normpath(link.parent / link.readlink()))
        prefixes.add(link.parent.parent)
    paths = {*map(Path, _SYSTEM), *(prefix / name for prefix in prefixes for name in _OF_INTERPRETER)}
    return sorted(path for path in paths if path.exists() and paths.isdisjoint(path.parents))


def mounts(paths: list[Path]) -> list[str]:
    arguments = []
    for path in paths:
        if path.is_symlink() and path.resolve() in paths:  # Cheaper than a mount.
            arguments += ["--symlink", str(path.resolve()), str(path)]
        else:
            arguments += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    return arguments


def leave_root(visible: list[Path], writable: Sequence[Path] = ()) -> list[str]:
    """The kernel exempts root from the limit on processes, even in a user namespace, so root becomes nobody."""
    if os.geteuid() != 0:
        return []
    bwrap, setpriv = find("bwrap"), find("setpriv")
    become_nobody = [setpriv, f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    needed = visible + [tool for tool in map(Path, (bwrap, setpriv)) if set(visible).isdisjoint(tool.parents)]
    if all(folder.stat().st_mode & stat.S_IXOTH for path in (*needed, *writable) for folder in path.resolve().parents):
        return become_nobody
    # Nobody cannot reach an interpreter under /root, so first build a view without the folders that bar the way.
    view = ["--bind", "/proc", "/proc", "--dev", "/dev", "--dir", "/tmp", *mounts(needed)]
    for path in writable:
        view += ["--dir", str(path.parent), "--bind", str(path), str(path)]
    return [bwrap, *view, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", *become_nobody]
