"""The default sandbox: Linux namespaces, set up by bubblewrap."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rl.core.errors import InfrastructureError, UserError
from rl.sandbox import seccomp
from rl.sandbox.process import Launch
from rl.sandbox.protocol import Sandbox
from rl.sandbox.supervised import refuse_image, supervise

# Not all of /usr, /usr/local or the interpreter's prefix: projects are kept in such places too.
_SYSTEM = (
    *(f"{top}/{name}" for top in ("", "/usr") for name in ("bin", "sbin", "lib", "lib64")),
    *("/usr/libexec", "/usr/include", "/usr/share", "/usr/local/bin", "/usr/local/lib"),
    *("/etc/alternatives", "/etc/ld.so.cache"),
)
_OF_INTERPRETER = ("bin", "lib", "lib64", "pyvenv.cfg")
_NOBODY = 65534
_SHARED_MEMORY = 2**20  # Enough for the locks of multiprocessing.
_REMEDY = (
    "Install bubblewrap 0.8 or later (apt-get install bubblewrap), and allow user namespaces on this machine or "
    "container.\nTo run the model's code with your own files and network open to it, set sandbox: unisolated."
)


@dataclass(kw_only=True)
class Bubblewrap(Sandbox):
    """No network, and none of the host's files but the system and the interpreter, read-only."""

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            visible = _visible_paths()
            self._wrapper = [*_leave_root(visible), _find("bwrap"), *self._arguments(visible)]
            with self.isolate(None):
                pass
        except (InfrastructureError, OSError) as error:
            raise UserError(f"Code cannot be isolated here. {error}\n{_REMEDY}") from error

    def _arguments(self, visible: list[Path]) -> list[str]:
        return [
            *("--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1", "--hostname", "sandbox"),
            *("--proc", "/proc", "--dev", "/dev"),
            *("--size", str(_SHARED_MEMORY), "--tmpfs", "/dev/shm"),
            *("--size", str(self.disk_mb * 2**20), "--tmpfs", "/tmp", "--chdir", "/tmp"),
            *_mounts(visible),
            # Both are folders in memory, with no bound on their size.
            *("--remount-ro", "/dev", "--remount-ro", "/"),
        ]

    @contextmanager
    def isolate(self, image: str | None) -> Iterator[Launch]:
        refuse_image(image)
        with open(os.memfd_create("seccomp"), "w+b", buffering=0) as rules:
            rules.write(seccomp.program())
            rules.seek(0)
            wrapper = [*self._wrapper, "--seccomp", str(rules.fileno())]
            with supervise(self, "/tmp", wrapper=wrapper, descriptors=[rules.fileno()]) as launch:
                yield launch


def _find(program: str) -> str:
    if not (path := shutil.which(program)):
        raise InfrastructureError(f"{program} is not on the PATH.")
    return os.path.realpath(path)


def _visible_paths() -> list[Path]:
    prefixes, link = {Path(sys.prefix), Path(sys.base_prefix)}, Path(sys.executable)
    while link.is_symlink():
        link = Path(os.path.normpath(link.parent / link.readlink()))
        prefixes.add(link.parent.parent)
    paths = {*map(Path, _SYSTEM), *(prefix / name for prefix in prefixes for name in _OF_INTERPRETER)}
    return sorted(path for path in paths if path.exists() and paths.isdisjoint(path.parents))


def _mounts(paths: list[Path]) -> list[str]:
    arguments = []
    for path in paths:
        if path.is_symlink() and path.resolve() in paths:  # Cheaper than a mount.
            arguments += ["--symlink", str(path.resolve()), str(path)]
        else:
            arguments += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    return arguments


def _leave_root(visible: list[Path]) -> list[str]:
    """The kernel exempts root from the limit on processes, even in a user namespace, so root becomes nobody."""
    if os.geteuid() != 0:
        return []
    bwrap, setpriv = _find("bwrap"), _find("setpriv")
    become_nobody = [setpriv, f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
    needed = visible + [tool for tool in map(Path, (bwrap, setpriv)) if set(visible).isdisjoint(tool.parents)]
    if all(folder.stat().st_mode & stat.S_IXOTH for path in needed for folder in path.resolve().parents):
        return become_nobody
    # Nobody cannot reach an interpreter under /root, so first build a view without the folders that bar the way.
    view = ["--bind", "/proc", "/proc", "--dev", "/dev", "--dir", "/tmp", *_mounts(needed)]
    return [bwrap, *view, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", *become_nobody]
