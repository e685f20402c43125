"""The files beside a Dockerfile, which COPY takes from."""

import glob
import hashlib
import io
import posixpath
import re
import tarfile
from pathlib import Path, PurePosixPath

from rl.core.errors import UserError
from rl.core.text import read_text
from rl.sandbox.cache import key_of, walk

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class BuildContext:
    """A Dockerfile's folder, less what its .dockerignore names."""

    def __init__(self, dockerfile: Path) -> None:
        self._dockerfile, self._folder = dockerfile, dockerfile.parent
        rules = _ignore_rules(self._folder / ".dockerignore")
        self._paths = [path for path in walk(self._folder) if not _is_ignored(path.relative_to(self._folder), rules)]

    def key(self) -> str:
        """By content, so that a copy of the folder, or the same one checked out again, needs no new build."""
        files = [(str(path.relative_to(self._folder)), path.lstat().st_mode, _content(path)) for path in self._paths]
        return key_of(read_text(self._dockerfile), files)

    def find(self, pattern: str, place: str) -> list[Path]:
        """A source never leaves the folder, whether by `..` or by a link."""
        relative = posixpath.normpath("/" + pattern.lstrip("/")).lstrip("/") or "."
        matches = glob.glob(relative, root_dir=self._folder, include_hidden=True)
        found = [self._folder / match for match in sorted(matches)]
        found = [path for path in found if self._below(path.resolve())]
        if not found:
            raise UserError(f"{place}: {pattern} is not in {self._folder}.\nAdd it there, and check .dockerignore.")
        return found

    def pack(self, sources: list[Path], renamed: str | None, mode: int | None) -> bytes:
        """A tar file of the files, and of the folders' contents. `renamed` is the new name of a single file."""
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for source in sources:
                real = source.resolve()
                for path in self._below(real):
                    name = str(path.relative_to(real)) if real.is_dir() else renamed or source.name
                    if name != ".":
                        _add(archive, path, name, mode)
        return packed.getvalue()

    def _below(self, source: Path) -> list[Path]:
        if not source.is_relative_to(self._folder):
            return []
        return [path for path in (self._folder, *self._paths) if path.is_relative_to(source)]


def _add(archive: tarfile.TarFile, path: Path, name: str, mode: int | None) -> None:
    entry, content = tarfile.TarInfo(name), b""
    entry.mode = path.lstat().st_mode & 0o777 if mode is None else mode
    if path.is_symlink():
        entry.type, entry.linkname = tarfile.SYMTYPE, str(path.readlink())
    elif path.is_dir():
        entry.type = tarfile.DIRTYPE
    elif path.is_file():
        content = path.read_bytes()
    entry.size = len(content)
    archive.addfile(entry, io.BytesIO(content))


def _content(path: Path) -> str:
    if path.is_symlink():
        return str(path.readlink())
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _ignore_rules(path: Path) -> list[tuple[re.Pattern[str], bool]]:
    """Each pattern, and whether it ignores what it matches or brings that back."""
    rules = []
    for line in map(str.strip, read_text(path).split("\n") if path.is_file() else []):
        if line and not line.startswith("#"):
            pattern = posixpath.normpath(line.removeprefix("!").strip()).strip("/")
            pieces = re.findall(r"\*\*/?|\[[^\]]+\]|.", pattern)
            is_class = re.compile(r"\[.+\]").fullmatch
            regex = "".join(piece if is_class(piece) else _WILDCARDS.get(piece, re.escape(piece)) for piece in pieces)
            rules.append((re.compile(f"{regex}(/.*)?"), not line.startswith("!")))
    return rules


def _is_ignored(path: PurePosixPath | Path, rules: list[tuple[re.Pattern[str], bool]]) -> bool:
    """The last rule that matches decides."""
    return next((ignores for pattern, ignores in reversed(rules) if pattern.fullmatch(str(path))), False)
