"""From what a user calls a run, a folder or a URL, to its files."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rl.config.paths import output
from rl.core.buckets import Url, inside, is_url, refusal, require_writable
from rl.core.errors import RunError, UserError
from rl.core.transfers import cache_of, list_files
from rl.runs.folder import SWEEP, RunFolder
from rl.runs.storage.bucket_copy import BucketCopy
from rl.runs.storage.bucket_folder import BucketRunFolder, MirroredRunFolder
from rl.runs.storage.bucket_lease import LEASE, Lease
from rl.runs.storage.bucket_mirror import Mirror
from rl.runs.storage.files import remove_folder

_LAST_UPLOAD_S = 30.0


def open_run(name: str | os.PathLike[str], anchor: Callable[[Path], Path] = output) -> RunFolder:
    """One that exists, for reading. `anchor` says where a relative path leads."""
    if not is_url(name):
        return RunFolder.open(anchor(Path(name).expanduser()))
    copy = _listed(str(name))
    if "run.json" not in copy.stored:
        within = [str(copy.url / path.removesuffix("/run.json")) for path in copy.stored if path.endswith("/run.json")]
        hint = f"Did you mean {' or '.join(within[:5])}?" if within else "Check the bucket's name and the path."
        raise UserError(f"{copy.url} is not a run, because it has no run.json.\n{hint}")
    copy.follow_listing()
    run = BucketRunFolder(copy.root, copy)
    run.info()  # It refuses a newer format.
    return run


def open_runs(name: str) -> list[RunFolder]:
    """The run, or for a sweep's folder, each of its runs that has trained."""
    if is_url(name):
        copy = _listed(name)
        copy.download_again(SWEEP)
        folder, marker = str(copy.url), copy.root / SWEEP if SWEEP in copy.stored else None
    else:
        folder = str(output(Path(name).expanduser()))
        marker = Path(folder, SWEEP)
    if not (marker and marker.is_file()):
        # A run writes its run.json only once its model has been downloaded.
        is_starting = not is_url(name) and RunFolder(Path(folder)).is_locked()
        return [RunFolder(Path(folder)) if is_starting else open_run(name)]
    try:
        names = [run["name"] for setting in json.loads(marker.read_text())["settings"] for run in setting["runs"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{inside(folder, SWEEP)} is damaged.\nRepeat the sweep's command to write it.") from error
    runs = [run for run in (existing_run(inside(folder, name)) for name in names) if run and run.rows("metrics")]
    if not runs:
        raise UserError(f"No run of the sweep {folder} has finished a step yet.\nTry again later.")
    return runs


def open_all(names: list[str]) -> list[RunFolder]:
    return [run for name in names for run in open_runs(name)]


def is_run(name: str) -> bool:
    return "run.json" in _listed(name).stored if is_url(name) else (output(name) / "run.json").is_file()


def existing_run(run_dir: Path | str) -> RunFolder | None:
    """For reading what a recipe's `run_dir` already holds."""
    return open_run(run_dir) if is_run(str(run_dir)) else None


def live_run(name: str) -> RunFolder:
    """The folder through which a run that is going on takes requests."""
    if not is_url(name):
        return RunFolder(output(name))
    run = RunFolder(working_folder(name))
    if not run.is_locked():
        raise UserError(
            f"No run on this machine is writing {name}, and requests do not travel through a bucket.\n"
            "Run this command on the machine of the run's driver."
        )
    return run


def working_folder(run_dir: Path | str) -> Path:
    """Where the driver of that run writes."""
    return cache_of(Url.parse(str(run_dir)), "runs") if is_url(run_dir) else Path(run_dir)


@contextmanager
def run_to_write(run_dir: Path | str, patience_s: float, warn: Callable[[str], None]) -> Iterator[RunFolder]:
    """For a URL, it keeps other runs out, and mirrors a working copy. It waits `patience_s` for an outage to end."""
    if not is_url(run_dir):
        yield RunFolder(Path(run_dir))
        return
    url, root = Url.parse(str(run_dir)), working_folder(run_dir)
    with ExitStack() as cleanup:
        cleanup.enter_context(_only_run_on_this_machine(url, root))
        require_writable(str(url))
        lease = Lease(url)
        try:
            _require_run_or_nothing(url)
            was_killed = lease.acquire(warn)
        except OSError as error:
            raise refusal(url, error, "run_dir") from error
        cleanup.callback(lease.stop_renewing)
        mirror = Mirror(url, root, lease, patience_s, warn)
        cleanup.callback(mirror.stop)
        mirror.start(was_killed)
        run = MirroredRunFolder(root, mirror)
        if was_killed:
            for folder in (root, *root.glob("stages/*")):
                MirroredRunFolder(folder, mirror).skip_unsent_versions()
        try:
            yield run
        except BaseException:
            mirror.patience_s = min(mirror.patience_s, _LAST_UPLOAD_S)
            try:
                _hand_over(mirror, lease)
            except RunError as error:  # The error that ended the run matters more.
                warn(f"The last logs are only in {root}. {error}")
            raise
        _hand_over(mirror, lease)
        remove_folder(root)


def _listed(name: str) -> BucketCopy:
    url = Url.parse(name, "The run")
    copy = BucketCopy(url, cache_of(url, "read"))
    copy.list_bucket()
    return copy


@contextmanager
def _only_run_on_this_machine(url: Url, root: Path) -> Iterator[None]:
    lock = FileLock(root.with_name(f".{root.name}.lock"), blocking=False)
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise UserError(
            f"run_dir: another run on this machine is writing {url}.\nStop it, or choose another with run_dir=URL."
        ) from error
    except OSError as error:
        raise UserError(
            f"run_dir: the working copy {root} cannot be written: {error.strerror}.\nSet RL_CACHE to another folder."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _require_run_or_nothing(url: Url) -> None:
    names = [name for name in list_files(url) if not name.startswith((LEASE, ".probe-"))]
    if names and "run.json" not in names:
        raise UserError(
            f"run_dir: {url} is not a run, but holds other objects, such as {names[0]}.\n"
            "Choose an empty place, with run_dir=URL."
        )


def _hand_over(mirror: Mirror, lease: Lease) -> None:
    """The lease stays unless all has arrived, which is how the next run knows."""
    mirror.stop()
    mirror.flush()
    mirror.call(lease.release)
