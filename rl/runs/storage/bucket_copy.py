"""A local copy of a run in a bucket, into which files are fetched when they are first needed."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rl.core.buckets import Url, is_outage, refusal
from rl.core.transfers import MODEL_MARKERS, Stamp, download, for_each, list_files
from rl.runs.storage.checkpoints import MANIFEST
from rl.runs.storage.files import remove_folder

T = TypeVar("T")

PLAIN_MARKER = ".whole"
"""For a folder that has no file of its own to serve as one."""
MARKERS = (MANIFEST, *MODEL_MARKERS, PLAIN_MARKER)

_MARKED_FOLDER = re.compile(
    r"((?:(?:stages|discarded)/[^/]+/)*(?:model|data|inputs/[^/]+|(?:evaluated|checkpoints)/step-\d+))/"
)
_DISCARDED = re.compile(r"(?:stages/[^/]+/)?discarded/[^/]+(?=/)")


def marked_folder(name: str) -> str | None:
    """The folder around this file that must be whole or absent, if there is one."""
    found = _MARKED_FOLDER.match(name)
    return found[1] if found else None


class BucketCopy:
    """Knows what the bucket held when it was listed. A model that has not been fetched is an empty folder."""

    def __init__(self, url: Url, root: Path) -> None:
        self.url, self.root = url, root
        self.stored: dict[str, Stamp] = {}

    def name_of(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def url_of(self, path: Path) -> Url:
        return self.url / self.name_of(path)

    def call(self, work: Callable[[], T]) -> T:
        """Runs work on the bucket. Someone who only reads would rather be told of an outage than wait for its end."""
        try:
            return work()
        except OSError as error:
            if not is_outage(error):
                raise
            raise refusal(self.url, error, str(self.url)) from error

    def is_whole(self, folder: str) -> bool:
        return any(f"{folder}/{marker}" in self.stored for marker in MARKERS)

    def marked_folders(self) -> set[str]:
        return set(filter(None, map(marked_folder, self.stored.copy())))

    def names_under(self, path: Path) -> list[str]:
        """Of the stored file with this path, or of those in this folder."""
        prefix = f"{self.name_of(path)}/"
        return [name for name in self.stored.copy() if f"{name}/".startswith(prefix)]

    def list_bucket(self) -> None:
        self.stored = self.call(lambda: list_files(self.url))

    def follow_listing(self) -> None:
        """Drops from the copy whatever the bucket no longer has."""
        for path in list(self.root.rglob("[!.]*")):
            name = self.name_of(path)
            if marked_folder(f"{name}/") == name and not self.is_whole(name):
                remove_folder(path)
            elif path.is_file() and name not in self.stored:
                path.unlink(missing_ok=True)
        # Empty folders are enough to tell which steps are kept, and which numbers `discarded/` has used.
        discarded = {found[0] for found in map(_DISCARDED.match, self.stored) if found}
        models = {folder for folder in self.marked_folders() if self.is_whole(folder) and "checkpoints/" not in folder}
        for folder in discarded | models:
            (self.root / folder).mkdir(parents=True, exist_ok=True)

    def fetch(self, names: list[str]) -> None:
        """Those in a folder that is not whole are left out."""
        missing = [name for name in names if self._is_usable(name) and not self._has(name)]
        if missing:
            self.call(lambda: for_each(self._download, [name for name in missing if not self._has(name)]))

    def download_again(self, name: str) -> None:
        """A store tells times to the second, so a file that was rewritten at the same size can seem unchanged."""
        if name in self.stored:
            self.call(lambda: self._download(name))

    def _is_usable(self, name: str) -> bool:
        folder = marked_folder(name)
        return not folder or self.is_whole(folder)

    def _has(self, name: str) -> bool:
        return Stamp.of(self.root / name) == self.stored[name]

    def _download(self, name: str) -> None:
        with suppress(FileNotFoundError):  # The run has gone back to a checkpoint since the listing.
            download(self.url / name, self.root / name, self.stored[name])
