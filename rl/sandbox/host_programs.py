"""Copies of this machine's programs, with their libraries, that run where nothing else is installed."""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from rl.core.errors import InfrastructureError
from rl.sandbox.cache import cached, key_of, stamps

TOOLKIT_AT = "/.inflight"
TOOLKIT_PYTHON = (
    *(f"{TOOLKIT_AT}/loader", "--inhibit-cache", "--library-path", f"{TOOLKIT_AT}/lib"),
    *(f"{TOOLKIT_AT}/bin/python3", "-X", "utf8", "-B"),
)
"""Starts our interpreter in any image, whichever C library that has, if any."""

_INSIDE = ("supervisor.py", "relay_inside.py", "chores_inside.py")
_LIST_MODULES = """
import sys
for path in sys.argv[1:]:
    exec(open(path).read(), {"__name__": "listed"})
import encodings.ascii, encodings.idna, warnings  # These are imported only when used, the last by os.execvpe.
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", None) or "")
"""
_TOOLS = (
    "bash sh env awk basename cat chmod chown cmp comm cp cut date dd df diff dirname du echo expr false find grep "
    "gzip head id join ln ls md5sum mkdir mkfifo mktemp mv nl nohup od paste printf pwd readlink realpath rm rmdir sed "
    "seq setsid sha256sum sleep sort split stat tac tail tar tee test timeout touch tr true uname uniq wc xargs yes"
)
_DEADLINE_S = 120


def toolkit() -> Path:
    """A folder with just enough of our Python to run the supervisor, which is mounted into images read-only."""
    interpreter, modules = Path(sys.executable).resolve(), _modules()

    def fill(folder: Path) -> None:
        library = Path(sysconfig.get_path("stdlib"))
        copied_library = folder / library.parent.name / library.name
        (copied_library / "lib-dynload").mkdir(parents=True)  # Python looks for it, even if all modules are built in.
        _copy(interpreter, folder / "bin/python3")
        for module in modules:
            is_compiled = module.suffix == ".so"
            _copy(
                module, copied_library / (f"lib-dynload/{module.name}" if is_compiled else module.relative_to(library))
            )
        loader, libraries = _libraries([interpreter, *(module for module in modules if module.suffix == ".so")])
        _copy(loader, folder / "loader")
        for name, path in libraries.items():
            _copy(path, folder / "lib" / name)
        _output([sys.executable, "-I", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", str(folder)])
        for path in folder.rglob("*"):  # Whatever the umask, since the sandbox may run as another user.
            path.chmod(0o755)

    return cached(f"toolkit-{key_of(stamps([interpreter, *modules]))}", fill)


def host_tools() -> list[Path]:
    """The shell and text tools that this machine has. Only the system's own, so that the PATH changes nothing."""
    found = (shutil.which(name, path="/usr/bin:/bin") for name in _TOOLS.split())
    return [Path(path) for path in found if path]


def fill_with_host_tools(root: Path) -> None:
    for name in ("usr/bin", "usr/lib", "usr/local/bin", "etc", "root"):
        (root / name).mkdir(parents=True)
    # A loader searches /usr/lib or /usr/lib64 by default, depending on the distribution.
    for link, target in {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib", "usr/lib64": "lib"}.items():
        (root / link).symlink_to(target)
    programs = host_tools()
    loader, libraries = _libraries(programs)
    for program in programs:
        _copy(program, root / "usr/bin" / program.name)
    for name, path in (libraries | {loader.name: loader}).items():
        _copy(path, root / "usr/lib" / name)
    (root / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/bash\n")
    (root / "etc/group").write_text("root:x:0:\n")


@functools.cache
def _modules() -> list[Path]:
    """The files of the standard library that our code in a sandbox imports."""
    sources = [str(Path(__file__).with_name(name)) for name in _INSIDE]
    listed = _output([sys.executable, "-I", "-S", "-c", _LIST_MODULES, *sources]).splitlines()
    return sorted({Path(os.__file__), *map(Path, filter(None, listed))})


def _libraries(programs: Iterable[Path]) -> tuple[Path, dict[str, Path]]:
    """The programs' loader, and their shared libraries by the names that they ask for."""
    listing = _output(["ldd", *(str(program) for program in programs if _is_binary(program))])
    loaders = re.findall(r"^\s+(/\S*/ld-\S+) (?:=> .+ )?\(0x", listing, re.MULTILINE)
    if not loaders:
        raise InfrastructureError("Images need a Python that is linked dynamically, with glibc. Use such a Python.")
    libraries = re.findall(r"^\s+(\S+) => (/.+) \(0x", listing, re.MULTILINE)
    return Path(loaders[0]), {Path(name).name: Path(path) for name, path in libraries}


def _is_binary(program: Path) -> bool:
    with program.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _output(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, timeout=_DEADLINE_S)
    if result.returncode:
        raise InfrastructureError(f"{command[0]} failed while preparing for images: {result.stderr.strip()[-300:]}")
    return result.stdout


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755)
