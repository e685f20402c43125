"""Copying files between a disk and a bucket.

A bucket cannot rename a folder. So a folder that must be whole or absent has a marker: the file that its readers open
first, which is written last and deleted first.
"""

import logging
import os
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from rl.core.buckets import Url, cause_of, is_unreachable, is_url, patiently, refusal
from rl.core.errors import UserError

log = logging.getLogger(__name__)

MODEL_MARKERS = ("config.json", "adapter_config.json")
HELD_BACK = ".pending"
"""Ends the name of a marker that waits for the rest of its folder."""

_BLOCK_BYTES = 1 << 26
_BLOCKS_IN_FLIGHT = 2
_THREADS = 4
_DOWNLOAD_S = 3600


class Stamp(NamedTuple):
    """Tells one content of a file from another without reading it."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp | None":
        try:
            status = path.stat()
        except FileNotFoundError:
            return None
        return cls(status.st_size, status.st_mtime_ns)


def cache_of(url: Url, purpose: str) -> Path:
    """Where this machine keeps its copy. A run and its readers give different purposes, and so never meet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "inflight"
    root = Path(os.environ.get("RL_CACHE") or default).expanduser().absolute()
    # Two endpoints may each have a bucket of one name.
    store = f"{url.scheme}-{zlib.crc32(url.endpoint.encode()):08x}" if url.endpoint else url.scheme
    return root / purpose / store / url.path


def list_files(url: Url) -> dict[str, Stamp]:
    """Every object under the URL, by its name within it."""
    from pyarrow.fs import FileSelector

    found = url.filesystem.get_file_info(FileSelector(url.path, allow_not_found=True, recursive=True))
    files = {info.path.removeprefix(f"{url.path}/"): info for info in found if info.is_file}
    # A key may be any text, and one with `..` would lead out of the local copy.
    return {name: Stamp(info.size, info.mtime_ns) for name, info in files.items() if _is_plain(name)}


def _is_plain(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/"))


def read_object(url: Url) -> bytes:
    with url.filesystem.open_input_stream(url.path, compression=None) as stream:
        return stream.read()


def write_object(url: Url, data: bytes) -> None:
    with url.filesystem.open_output_stream(url.path, compression=None) as stream:
        stream.write(data)


def delete_object(url: Url) -> None:
    with suppress(FileNotFoundError):  # An earlier try may have got this far.
        url.filesystem.delete_file(url.path)


def delete_folder(url: Url) -> None:
    with suppress(FileNotFoundError):
        url.filesystem.delete_dir(url.path)


def upload(path: Path, url: Url) -> None:
    with path.open("rb") as file, url.filesystem.open_output_stream(url.path, compression=None) as stream:
        for count, block in enumerate(iter(lambda: file.read(_BLOCK_BYTES), b""), 1):
            stream.write(block)
            if count % _BLOCKS_IN_FLIGHT == 0:  # pyarrow would queue the whole file in memory.
                stream.flush()


def download(url: Url, path: Path, stamp: Stamp) -> None:
    """The file appears whole, and with the object's time, by which it is known to be current."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        with url.filesystem.open_input_stream(url.path, compression=None) as stream, partial.open("wb") as file:
            shutil.copyfileobj(stream, file, _BLOCK_BYTES)
        os.utime(partial, ns=(stamp.modified_ns, stamp.modified_ns))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def for_each(work: Callable[[str], object], names: Iterable[str]) -> None:
    """A few at a time, since most of a small file's time is the round trip. The first failure drops the rest."""
    with ThreadPoolExecutor(_THREADS, "transfer") as threads:
        list(threads.map(work, names))


@contextmanager
def staged(folder: Path | str, patience_s: float) -> Iterator[Path]:
    """A folder to write this process's share of a model into. For a URL, it is uploaded at the end, but for its marker.

    Whoever knows that every share has arrived then puts the marker in place.
    """
    if not is_url(folder):
        yield Path(folder)
        return
    url = Url.parse(str(folder))
    with tempfile.TemporaryDirectory(prefix="rl-export-") as scratch:
        yield Path(scratch)

        def send(name: str) -> None:
            target = url / (name + HELD_BACK if name in MODEL_MARKERS else name)
            patiently(url, lambda: upload(Path(scratch, name), target), patience_s)

        for_each(send, [str(path.relative_to(scratch)) for path in Path(scratch).rglob("*") if path.is_file()])


def fetch_model(location: str, weights: bool) -> Path:
    """This machine's copy of a model in a bucket, brought up to date."""
    url = Url.parse(location, "model")
    folder = cache_of(url, "models")
    complete = folder.with_name(f".{folder.name}.complete")
    try:
        files = list_files(url)
        if not files.keys() & MODEL_MARKERS:
            raise UserError(f"model: {url} holds no whole model.\nName a run's model, as in RUN/model.")
        folder.mkdir(parents=True, exist_ok=True)
        # A node's ranks and engines all ask at once.
        with FileLock(folder.with_name(f".{folder.name}.lock"), timeout=_DOWNLOAD_S):
            held = {str(path.relative_to(folder)): Stamp.of(path) for path in folder.rglob("*") if path.is_file()}
            if held != files:
                complete.unlink(missing_ok=True)
            for name in held:
                if held[name] != files.get(name):
                    (folder / name).unlink()
            wanted = [name for name in files if weights or not name.endswith(".safetensors")]
            missing = [name for name in wanted if held.get(name) != files[name]]
            for_each(lambda name: download(url / name, folder / name, files[name]), missing)
            if weights:
                complete.touch()
    except OSError as error:
        if not (is_unreachable(error) and complete.exists() and folder.is_dir()):
            raise refusal(url, error, "model") from error
        # A run that trains this model asks for it again whenever it restarts an actor or exports.
        log.warning("%s cannot be reached, so the copy in %s is used: %s", url, folder, cause_of(error))
    return folder
