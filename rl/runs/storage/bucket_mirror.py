"""The working copy of a run in a bucket, and the thread that uploads it.

The bucket is the only truth: a working copy is made afresh at every start, so a stale one can overwrite nothing. There
is no queue. Each round uploads the files that have changed, so an outage takes no memory however long it lasts.
"""

import json
import logging
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rl.core.buckets import Url, cause_of, is_outage, patiently
from rl.core.errors import RunError
from rl.core.transfers import Stamp, delete_folder, delete_object, for_each, list_files, upload, write_object
from rl.runs.storage.bucket_copy import MARKERS, PLAIN_MARKER, BucketCopy, marked_folder
from rl.runs.storage.bucket_lease import Lease
from rl.runs.storage.files import remove_folder

T = TypeVar("T")
log = logging.getLogger(__name__)

ROUND_S = 5.0
UNSENT_VERSIONS = 1000
"""The most version numbers that a run may use before the bucket knows of them."""

_PAUSE_FOR_EACH_S = 4  # A log is uploaded whole, so rounds grow longer. They take a fifth of the time at most.
_LONGEST_PAUSE_S = 300.0
_FETCHED_ON_DEMAND = re.compile(
    r"(stages/[^/]+/)?(episodes|eval_episodes|token_metrics|checkpoints|discarded|tensorboard)/|\."
)
_MADE_HERE = ".working-copy"


class Mirror(BucketCopy):
    """For the one process that holds the lease. It deletes from the bucket only what it is told to."""

    def __init__(self, url: Url, root: Path, lease: Lease, patience_s: float, warn: Callable[[str], None]) -> None:
        super().__init__(url, root)
        self.patience_s = patience_s
        self._lease, self._warn = lease, warn
        self._sent: dict[str, Stamp | None] = {}
        """Each local file as it was when it last equalled the bucket's."""
        self._versions = self._sent_versions = 0
        self._failing_since: float | None = None
        self._failure: Exception | None = None
        self._lock = threading.RLock()
        self._give_up, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_uploading, name="mirror", daemon=True)

    def start(self, was_killed: bool) -> None:
        remove_folder(self.root)
        self.root.mkdir(parents=True)
        (self.root / _MADE_HERE).touch()
        if not was_killed:
            self.change(self._mark_copied_data)
        self.remove_cut_uploads()
        self.follow_listing()
        self.fetch([name for name in self.stored if not marked_folder(name) and not _FETCHED_ON_DEMAND.match(name)])
        self._thread.start()

    def stop(self) -> None:
        """No round begins after this. One that is under way ends before the next `call` does its work."""
        self._closing.set()

    def call(self, work: Callable[[], T]) -> T:
        """Waits out an outage, counted from its beginning."""
        waited_s = time.monotonic() - (self._failing_since or time.monotonic())
        return patiently(self.url, lambda: self._try(work), self.patience_s - waited_s, self._give_up)

    def change(self, work: Callable[[], T]) -> T:
        """Like `call`, for work that writes to the bucket."""

        def as_holder() -> T:
            self._lease.require_held()
            return work()

        return self.call(as_holder)

    def hurry(self) -> None:
        waiting, self._give_up = self._give_up, threading.Event()
        waiting.set()

    def flush(self) -> None:
        """Returns once the bucket has all that was written before the call."""
        self.change(self._upload_changes)

    def raise_failure(self) -> None:
        """Any that waiting would not mend."""
        if self._failure:
            raise self._failure

    def count_version(self) -> None:
        self._versions += 1
        if self._versions - self._sent_versions >= UNSENT_VERSIONS:
            self.flush()

    def download_again(self, name: str) -> None:
        """The working copy is never behind the bucket."""

    def relist(self, folder: Path) -> None:
        """For a folder that ranks have written to. Call it within `change`."""
        prefix = f"{self.name_of(folder)}/"
        found = {prefix + name: stamp for name, stamp in list_files(self.url_of(folder)).items()}
        self.stored = {name: stamp for name, stamp in self.stored.items() if not name.startswith(prefix)} | found

    def remove(self, path: Path) -> None:
        """A file or a folder, from the bucket and from the working copy."""
        self.change(lambda: self._delete(path))
        if path.is_dir():
            remove_folder(path)
        path.unlink(missing_ok=True)

    def move(self, folder: Path, target: Path) -> None:
        """The bucket copies the objects itself. Cut short, this leaves no folder that seems whole and is not."""
        self.flush()
        self.remove(target)
        names = self.names_under(folder)

        def copy(name: str) -> None:
            moved = self.name_of(target / (self.root / name).relative_to(folder))
            self.url.filesystem.copy_file((self.url / name).path, (self.url / moved).path)
            self.stored[moved] = self.stored[name]

        self.change(lambda: for_each(copy, [name for name in names if not _is_marker(name)]))
        self.change(lambda: for_each(copy, filter(_is_marker, names)))
        self.remove(folder)
        target.mkdir(parents=True)

    def remove_cut_uploads(self) -> None:
        """Only while no rank is writing."""

        def remove() -> None:
            self.list_bucket()
            for folder in self.marked_folders():
                if not self.is_whole(folder):
                    self._delete(self.root / folder)

        self.change(remove)

    def _mark_copied_data(self) -> None:
        """No upload was cut, so a `data/` without a marker came with a run that someone copied from a disk."""
        self.list_bucket()
        for folder in self.marked_folders():
            if Path(folder).name == "data" and not self.is_whole(folder):
                write_object(self.url / folder / PLAIN_MARKER, b"")

    def _has(self, name: str) -> bool:
        return name in self._sent or (self.root / name).exists()

    def _download(self, name: str) -> None:
        super()._download(name)
        self._sent[name] = Stamp.of(self.root / name)

    def _try(self, work: Callable[[], T]) -> T:
        with self._lock:
            try:
                result = work()
            except OSError as error:
                if is_outage(error) and self._failing_since is None:
                    self._failing_since = time.monotonic()
                    self._warn(
                        f"{self.url} cannot be reached. Trying again for up to {self.patience_s:g} s "
                        f"(learner.timeout_s). {cause_of(error)}"
                    )
                raise
            if self._failing_since is not None:
                self._failing_since = None
                self._warn(f"{self.url} can be reached again.")
            return result

    def _keep_uploading(self) -> None:
        def upload_round() -> None:
            if not self._closing.is_set():
                self._lease.require_held()
                self._upload_changes()

        pause_s = ROUND_S
        while not self._closing.wait(pause_s):
            began = time.monotonic()
            try:
                self._try(upload_round)
                pause_s = min(max(ROUND_S, _PAUSE_FOR_EACH_S * (time.monotonic() - began)), _LONGEST_PAUSE_S)
            except OSError as error:
                log.warning("An upload to %s failed: %s", self.url, cause_of(error))
                pause_s = ROUND_S
            except Exception as error:
                self._failure = error
                return

    def _upload_changes(self) -> None:
        if not (self.root / _MADE_HERE).exists():  # Its logs would begin again, and replace the whole ones.
            raise RunError(f"The working copy {self.root} was deleted.\nThe same command resumes from {self.url}.")
        if not (self.root / "run.json").exists():  # A recipe that is refused leaves nothing behind.
            return
        versions = self._versions
        # Read before the rest and uploaded after it, so that `finished` means that all has arrived.
        paths = [*self.root.glob("stages/*/run.json"), self.root / "run.json"]
        infos = {self.name_of(path): (Stamp.of(path), path.read_bytes()) for path in paths}
        for name, (written, content) in reversed(infos.items()):
            if json.loads(content).get("status") != "finished":  # The bucket's may still say so, in an extended run.
                self._upload_info(name, written, content)
            elif name not in self.stored:  # Without one, what follows would not be known as a run's.
                write_object(self.url / name, b"{}\n")

        by_folder: dict[str | None, dict[str, Stamp]] = defaultdict(dict)
        for name, stamp in self._local_files().items():
            by_folder[marked_folder(name)][name] = stamp
        loose = by_folder.pop(None, {})
        for_each(self._upload, [name for name in self._changed(loose) if Path(name).name != "run.json"])
        for folder, files in by_folder.items():
            changed = self._changed(files)
            if not folder or not changed or "checkpoints/" in folder:
                continue
            if self.is_whole(folder) and not self._sent.keys() >= set(self.names_under(self.root / folder)):
                for_each(self._upload, changed)  # They were added to a model that has not been fetched.
            else:
                self._upload_whole(folder, list(files))

        for name, (written, content) in infos.items():
            self._upload_info(name, written, content)
        self._sent_versions = versions

    def _upload_info(self, name: str, written: Stamp | None, content: bytes) -> None:
        if written and written != self._sent.get(name):
            write_object(self.url / name, content)
            self.stored[name] = self._sent[name] = written

    def _local_files(self) -> dict[str, Stamp]:
        """A name with a leading dot is of something unfinished, or of use only on this machine."""
        found = {}
        for folder, folders, names in os.walk(self.root):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (Path(folder, name) for name in names if not name.startswith(".")):
                if stamp := Stamp.of(path):
                    found[self.name_of(path)] = stamp
        return found

    def _changed(self, files: dict[str, Stamp]) -> list[str]:
        return [name for name, stamp in files.items() if stamp != self._sent.get(name)]

    def _upload(self, name: str) -> None:
        stamp = Stamp.of(self.root / name)  # Taken first, so that a line added meanwhile goes in the next round.
        if stamp:
            upload(self.root / name, self.url / name)
            self.stored[name] = self._sent[name] = stamp

    def _upload_whole(self, folder: str, names: list[str]) -> None:
        self._delete(self.root / folder)
        markers = [name for name in names if _is_marker(name)]
        try:
            for_each(self._upload, [name for name in names if name not in markers])
            for_each(self._upload, markers)
            if not markers:
                write_object(self.url / folder / PLAIN_MARKER, b"")
                self.stored[f"{folder}/{PLAIN_MARKER}"] = self._sent[f"{folder}/{PLAIN_MARKER}"] = Stamp(0, 0)
        except OSError:
            self._sent |= dict.fromkeys(names)  # The next round begins this folder again.
            raise

    def _delete(self, path: Path) -> None:
        own_name, names = self.name_of(path), self.names_under(path)
        for_each(lambda name: delete_object(self.url / name), filter(_is_marker, names))
        if own_name in names:
            delete_object(self.url / own_name)
        else:
            # A stage that has lost its run.json but not the rest could never be run again.
            if f"{own_name}/run.json" in names:
                rest = [name for name in names if name != f"{own_name}/run.json"]
                for_each(lambda name: delete_object(self.url / name), rest)
            delete_folder(self.url / own_name)
        for name in names:
            self.stored.pop(name)
            self._sent.pop(name, None)


def _is_marker(name: str) -> bool:
    folder, _, own_name = name.rpartition("/")
    return own_name in MARKERS and folder == marked_folder(name)
