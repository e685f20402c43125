"""Unpacking an image's layers into a folder, so that no path or link in them can lead out of it."""

import io
import os
import shutil
import stat
import tarfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

import zstandard

from rl.sandbox.cache import remove_tree, walk

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_ZSTD = b"\x28\xb5\x2f\xfd"
_MOST_LINKS = 40


def within(root: Path, path: str | PurePosixPath) -> Path:
    """Follows a path as a process would whose root is `root`. What it gives holds no link."""
    resolved, pending, links = root, list(PurePosixPath(path).parts), 0
    while pending:
        part = pending.pop(0)
        if part.startswith("/"):
            resolved = root
        elif part == "..":
            resolved = root if resolved == root else resolved.parent
        elif (resolved / part).is_symlink():
            links += 1
            if links > _MOST_LINKS:
                raise tarfile.TarError(f"{path} leads through a loop of links")
            pending[:0] = (resolved / part).readlink().parts
        else:
            resolved = resolved / part
    return resolved


def apply_layer(root: Path, layer: IO[bytes]) -> None:
    """Adds a tar file, plain or compressed, on top of what `root` holds."""
    is_zstd = layer.read(len(_ZSTD)) == _ZSTD
    layer.seek(0)
    with ExitStack() as stack:
        if is_zstd:
            layer = stack.enter_context(zstandard.ZstdDecompressor().stream_reader(layer, read_across_frames=True))
        archive, changes = stack.enter_context(tarfile.open(fileobj=layer, mode="r|*")), _Layer(root)
        for entry in archive:
            changes.apply(entry, partial(archive.extractfile, entry))


def copy_folder(root: Path, source: Path) -> None:
    changes = _Layer(root)
    with tarfile.open(os.devnull, "w") as describer:
        for path in walk(source):
            entry = describer.gettarinfo(path, str(path.relative_to(source)))
            if entry:  # A socket has no entry.
                changes.apply(entry, partial(io.FileIO, path))


class _Layer:
    """One layer's changes. Its whiteouts hide only what lower layers put there, in whatever order they come."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._added: set[Path] = set()

    def apply(self, entry: tarfile.TarInfo, open_content: Callable[[], IO[bytes] | None]) -> None:
        path = self._place(entry.name)
        if path == self._root:
            return
        if path.name == _OPAQUE:
            self._hide_below(path.parent)
        elif path.name.startswith(_WHITEOUT):
            hidden = path.name.removeprefix(_WHITEOUT)
            if hidden in ("", ".", ".."):
                raise tarfile.TarError(f"the whiteout {entry.name} names no file")
            self._hide(path.with_name(hidden))
        elif not entry.isdev():  # A sandbox has a /dev of its own.
            self._create(path, entry, open_content)
            self._added.update((path, *path.parents))

    def _place(self, name: str) -> Path:
        """Where an entry goes. If a link is there, the entry replaces it and does not follow it."""
        path = PurePosixPath(name)
        if ".." in path.parts:
            raise tarfile.TarError(f"the path {name} leads out of the image")
        return within(self._root, path.parent) / path.name

    def _hide(self, path: Path) -> None:
        if path in self._added:
            self._hide_below(path)
        elif os.path.lexists(path):
            remove_tree(path)

    def _hide_below(self, folder: Path) -> None:
        if folder.is_dir() and not folder.is_symlink():
            for path in list(folder.iterdir()):
                self._hide(path)

    def _create(self, path: Path, entry: tarfile.TarInfo, open_content: Callable[[], IO[bytes] | None]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        merges = entry.isdir() and path.is_dir() and not path.is_symlink()
        if not merges:
            remove_tree(path)
        if entry.issym():
            path.symlink_to(entry.linkname)
            return
        if entry.islnk():
            os.link(self._place(entry.linkname), path, follow_symlinks=False)
            return
        if entry.isdir():
            path.mkdir(exist_ok=True)
        else:
            content = open_content()
            if content is None:
                raise tarfile.TarError(f"{entry.name} is of an unknown kind")
            with content, path.open("xb") as file:
                shutil.copyfileobj(content, file)
        # Without the set-id bits, and open to the owner, who must add the next layers.
        path.chmod(entry.mode & 0o1777 | (stat.S_IRWXU if entry.isdir() else stat.S_IRUSR))
        os.utime(path, (entry.mtime, entry.mtime))  # Or Python would find its bytecode stale.
