"""Copying a folder of weights from one run to another, where either may be in a bucket."""

import os
import shutil
import tempfile
from pathlib import Path

from rl.core.buckets import Url, is_url, patiently
from rl.core.transfers import Stamp, download, for_each, list_files, upload

_PATIENCE_S = 300.0


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """For a file that nobody changes in place. A hard link takes no room, and outlives the name that it came from."""
    try:
        os.link(os.path.realpath(source), target)  # The hub's cache consists of symbolic links.
    except OSError:  # Another file system, or one that has no hard links.
        shutil.copy(source, target)


def copy_files(source: Path | str, target: Path | str) -> None:
    """The files at the top of `source`. On one disk, tensors are linked."""
    if not is_url(target):
        Path(target).mkdir(parents=True, exist_ok=True)
    if is_url(source):
        _from_bucket(Url.parse(str(source)), target)
        return
    names = [path.name for path in Path(source).iterdir() if path.is_file()]
    if is_url(target):
        url = Url.parse(str(target))
        for_each(lambda name: patiently(url, lambda: upload(Path(source, name), url / name), _PATIENCE_S), names)
        return
    for name in names:
        copy = link_or_copy if name.endswith(".safetensors") else shutil.copyfile
        copy(Path(source, name), Path(target, name))


def _from_bucket(source: Url, target: Path | str) -> None:
    files = patiently(source, lambda: list_files(source), _PATIENCE_S)

    def copy(name: str) -> None:
        patiently(source, lambda: _copy_object(source / name, files[name], target, name), _PATIENCE_S)

    for_each(copy, [name for name in files if "/" not in name])


def _copy_object(source: Url, stamp: Stamp, folder: Path | str, name: str) -> None:
    if not is_url(folder):
        download(source, Path(folder, name), stamp)
        return
    target = Url.parse(str(folder)) / name
    if source.filesystem is target.filesystem:  # The store copies it by itself.
        source.filesystem.copy_file(source.path, target.path)
        return
    with tempfile.TemporaryDirectory(prefix="rl-copy-") as scratch:
        download(source, Path(scratch, name), stamp)
        upload(Path(scratch, name), target)
