"""The files that a job needs, copied to a folder of their own.

Ray would ship a whole working folder less what git ignores, which leaves most data out and old runs in.
"""

import glob
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.config.layers import VERBATIM_KEYS, Keys, Layers
from rl.config.operations import JobConfig
from rl.core.errors import UserError
from rl.core.text import read_text

_MAX_BYTES = 100e6  # Ray's dashboard takes 100 MiB.
_ON_THE_CLUSTER = (("run_dir",), ("metrics",), ("branch",))
_NOT_SOURCE = ("run.json", "pyvenv.cfg", "conda-meta")


@dataclass
class Bundle:
    """The files and packages that a job ships."""

    files: set[Path] = field(default_factory=set)
    """Relative to the working folder."""
    named: set[str] = field(default_factory=set)
    """The files and folders that the recipe asked for."""
    elsewhere: set[str] = field(default_factory=set)
    """Paths that the recipe gives in full, and that nodes must have themselves."""
    pip: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def copy_to(self, folder: Path) -> None:
        if self.size > _MAX_BYTES:
            largest = max(self.files, key=lambda path: path.stat().st_size)
            raise UserError(
                f"The job's files take {self.size / 1e6:,.0f} MB, and Ray ships {_MAX_BYTES / 1e6:.0f} at most. The "
                f"largest is {largest}.\nPut it where the nodes see it, and name it by its absolute path."
            )
        for path in self.files:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / path)

    def add(self, path: Path, key: str) -> Path:
        path = Path(os.path.relpath(path))
        if path.parts[:1] == ("..",):
            raise UserError(
                f"{key}: {path} is outside the working folder, so it would not be shipped.\n"
                "Submit from a folder that holds it, or give an absolute path that every node has."
            )
        self.named.add(f"{path}/" if path.is_dir() else str(path))
        self.files.update(_walk(path) if path.is_dir() else [path])
        return path

    def add_matches(self, folder: Path, pattern: str, key: str) -> None:
        if pattern.startswith(("/", "~")):
            self.elsewhere.add(pattern)
            return
        for name in glob.glob(pattern, root_dir=folder, recursive=True):
            self.add(folder / name, key)


def bundle(layers: Layers, job: JobConfig, shipped: set[Path]) -> Bundle:
    """The recipe's files, whatever they name by a relative path, and all Python files. `shipped` are on the nodes."""
    # A checkout's own package would take the place of the one on the nodes.
    found = Bundle({p for p in _walk(Path(), sources_only=True) if p.suffix == ".py" and p.parts[0] != "rl"})
    for path in set(layers.files) - shipped:
        if path.is_relative_to(Path.cwd()):
            found.add(path, "The recipe")
        else:
            found.elsewhere.add(str(path))
    for keys, text in _texts(layers.interpolated(), ()):
        if keys[:1] in _ON_THE_CLUSTER or keys in (("job", "secrets"), ("job", "pip")) or keys[-1] in VERBATIM_KEYS:
            continue
        if keys[-1] == "use" and ".py:" not in text:
            continue
        folder = layers.folders.get(keys, Path.cwd())
        name = next((n for n in (text, text.partition(":")[0]) if _names_file(folder, n)), None)
        if any(folder == recipe.parent for recipe in shipped):
            continue
        if name and name.startswith(("/", "~")):
            found.elsewhere.add(name)
        elif name:
            found.add(folder / name, ".".join(keys))
        elif "*" in text and keys[-1] in ("train", "eval"):
            found.add_matches(folder, text, ".".join(keys))
        elif keys == ("job", "files"):
            raise UserError(f"job.files: {folder / text} does not exist.\nPaths are relative to the recipe.")
    for entry in job.pip:
        found.pip += _requirements(entry, layers.folders["job", "pip"], found)
    return found


def _requirements(entry: str, folder: Path, found: Bundle) -> list[str]:
    if entry.endswith(".txt"):
        lines = (line.partition(" #")[0].strip() for line in read_text(folder / entry).splitlines())
        return [line for line in lines if line and not line.startswith("#")]
    if entry.endswith((".whl", ".tar.gz")) and "://" not in entry and not entry.startswith("/"):
        if not (folder / entry).is_file():
            raise UserError(f"job.pip: {folder / entry} does not exist.\nPaths are relative to the recipe.")
        return ["${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/" + str(found.add(folder / entry, "job.pip"))]
    return [entry]


def _names_file(folder: Path, name: str) -> bool:
    """An option such as a stop string may be `.` or `/` without meaning a folder."""
    return bool(name.strip("./~ ")) and os.path.exists(folder / os.path.expanduser(name))


def _texts(value: Any, keys: Keys) -> Iterator[tuple[Keys, str]]:
    if isinstance(value, str):
        yield keys, value
    for item in value if isinstance(value, list) else ():
        yield from _texts(item, keys)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from _texts(item, (*keys, str(key)))


def _walk(top: Path, sources_only: bool = False) -> Iterator[Path]:
    for folder, folders, names in os.walk(top):
        if sources_only and folder != str(top) and any(mark in (*names, *folders) for mark in _NOT_SOURCE):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from filter(Path.is_file, (Path(folder, name) for name in names if not name.startswith(".")))
