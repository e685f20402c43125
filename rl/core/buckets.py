"""Object stores, named by `s3://` and `gs://` URLs: connecting to them, and waiting out their outages."""

from __future__ import annotations

import functools
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qsl, urlencode

from rl.core.errors import RunError, UserError, is_disk_full, nearest
from rl.core.secrets import scrub

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

T = TypeVar("T")
log = logging.getLogger(__name__)

_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]*)://(?P<path>[^?]*)(\?(?P<query>.*))?", re.DOTALL | re.IGNORECASE)
_OPTIONS = {
    "s3": ("endpoint_override", "scheme", "region", "anonymous"),
    "gs": ("endpoint_override", "scheme", "anonymous"),
}
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or the machine's role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or the machine's service account",
}
_DENIED = re.compile(r"ACCESS|SIGNATURE|TOKEN|PERMISSION|UNAUTHENTICATED|credential", re.IGNORECASE)
_CONNECT_S = 5
_SILENCE_S = 30
_LONGEST_PAUSE_S = 10.0


class BucketError(RunError):
    """An object store failed for longer than it was waited for."""


def is_url(location: object) -> bool:
    return isinstance(location, str) and bool(_URL.fullmatch(location))


@dataclass(frozen=True)
class Url:
    """A place in a bucket. It never holds credentials, so it may be shown and stored."""

    scheme: str
    path: str
    """It begins with the bucket's name."""
    options: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str, key: str = "run_dir") -> Url:
        """`key` is the place that errors name. They do not quote the text, which may hold a credential."""
        found = _URL.fullmatch(text)
        if not found or found["scheme"].lower() not in _OPTIONS:
            raise UserError(f"{key}: this kind of URL is not supported.\nGive a folder, s3://... or gs://...")
        scheme, path = found["scheme"].lower(), found["path"].rstrip("/")
        options = dict(parse_qsl(found["query"] or ""))
        if path.startswith("anonymous@"):  # As pyarrow spells it.
            path, options["anonymous"] = path.removeprefix("anonymous@"), "true"
        bucket, *folders = path.split("/")
        if "@" in bucket + options.get("endpoint_override", "") or ":" in bucket:
            raise UserError(
                f"{key}: the URL holds credentials or a host, and it would be stored with the run.\n"
                f"Write {scheme}://BUCKET/PATH, and give credentials through {_CREDENTIALS[scheme]}."
            )
        for name in options.keys() - _OPTIONS[scheme]:
            raise UserError(f"{key}: a URL has no option {name}. {nearest(name, _OPTIONS[scheme])}")
        if not folders or {"", ".", ".."} & {bucket, *folders}:
            raise UserError(f"{key}: the URL must name a bucket and a path in it.\nAs in: {scheme}://BUCKET/runs/first")
        return cls(scheme, path, tuple(options.items()))

    def __str__(self) -> str:
        query = f"?{urlencode(self.options, safe=':/')}" if self.options else ""
        return f"{self.scheme}://{self.path}{query}"

    def __truediv__(self, name: str) -> Url:
        return replace(self, path=f"{self.path}/{name}") if name not in ("", ".") else self

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def endpoint(self) -> str | None:
        """None for the provider's own."""
        variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") if self.scheme == "s3" else ()
        return dict(self.options).get("endpoint_override") or _first_set(*variables)

    @property
    def filesystem(self) -> FileSystem:
        options = dict(self.options)
        # pyarrow takes the endpoint's scheme apart from its address.
        transport, _, address = (self.endpoint or "").rstrip("/").rpartition("://")
        settings: dict[str, Any] = {
            "endpoint_override": address or None,
            "scheme": transport or options.get("scheme"),
            "anonymous": options.get("anonymous") == "true",
        }
        if self.scheme == "gs":
            return _google(**settings)
        region = options.get("region") or _first_set("AWS_REGION", "AWS_DEFAULT_REGION")
        return _amazon(os.environ.get("AWS_SECRET_ACCESS_KEY"), region=region, **settings)


def _first_set(*variables: str) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


@functools.cache
def _amazon(_secret: str | None, **settings: Any) -> FileSystem:
    """The client finds the credentials itself. The first argument only makes other ones get a new client."""
    from pyarrow.fs import S3FileSystem

    # With a delayed open, a small file takes one request instead of three.
    return S3FileSystem(connect_timeout=_CONNECT_S, request_timeout=_SILENCE_S, allow_delayed_open=True, **settings)


@functools.cache
def _google(**settings: Any) -> FileSystem:
    from pyarrow.fs import GcsFileSystem

    # By default one call would be retried for a quarter of an hour.
    return GcsFileSystem(retry_time_limit=timedelta(seconds=_CONNECT_S), **settings)


def filesystem_of(location: Path | str) -> tuple[FileSystem, str]:
    """For a folder or a URL alike: its file system, and its path there."""
    if is_url(location):
        url = Url.parse(str(location))
        return url.filesystem, url.path
    from pyarrow.fs import LocalFileSystem

    return LocalFileSystem(), os.path.abspath(location)


def inside(location: Path | str, name: str) -> Path | str:
    """A name within a folder or a URL."""
    return str(Url.parse(str(location)) / name) if is_url(location) else Path(location, name)


def is_outage(error: BaseException) -> bool:
    """Whether trying again may help. pyarrow reports all that a store does wrong as an `OSError`."""
    if not isinstance(error, OSError) or isinstance(error, FileNotFoundError):
        return False
    is_local = error.filename is not None or is_disk_full(error)  # A store's errors have no file name.
    return not is_local


def is_unreachable(error: OSError) -> bool:
    return bool(re.search(r"NETWORK_CONNECTION|curl|UNAVAILABLE", str(error), re.IGNORECASE))


def patiently(
    location: Path | str | Url, work: Callable[[], T], patience_s: float, give_up: threading.Event | None = None
) -> T:
    """Calls `work` until the store lets it succeed, so it must be safe to repeat. A disk gets one try."""
    if not is_url(str(location)):
        return work()
    give_up = give_up or threading.Event()
    deadline, pause_s = time.monotonic() + patience_s, 0.25
    while True:
        try:
            return work()
        except OSError as error:
            if not is_outage(error):
                raise
            log.warning("%s failed: %s", location, cause_of(error))
            if time.monotonic() > deadline or give_up.wait(pause_s):
                raise BucketError(
                    f"{location} cannot be reached: {cause_of(error)}\nRun the same command again once it can."
                ) from error
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def cause_of(error: OSError) -> str:
    """The store's own words, less any credential that it quotes."""
    text = " ".join(str(error).split())
    for value in filter(None, map(os.environ.get, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"))):
        text = re.sub(rf"\b{re.escape(value)}\b", "<secret>", text)
    return scrub(text)[:400]


def refusal(url: Url, error: OSError, key: str) -> UserError:
    """For a store that fails at first contact, when the likeliest cause is a wrong setting."""
    cause = cause_of(error)
    if re.search(r"NO_SUCH_BUCKET|NoSuchBucket|bucket does not exist", cause, re.IGNORECASE):
        what, remedy = f"the bucket {url.bucket} does not exist", "Create it, or correct the name."
    elif is_unreachable(error):
        endpoint = re.sub(r"[^/]*@", "", url.endpoint or "the provider's own endpoint")
        what, remedy = f"the store at {endpoint} cannot be reached", "Check the network and the endpoint."
    elif _DENIED.search(cause):
        what = f"the credentials are missing or wrong, or do not cover {url}"
        remedy = f"Check {_CREDENTIALS[url.scheme]}."
    else:
        what, remedy = f"{url} cannot be used", "Check the bucket's name, its region and the credentials."
    return UserError(f"{key}: {what}.\n{remedy} The client said: {cause}")


def _require_bucket(url: Url) -> None:
    """Some stores would create a misspelt one at the first write."""
    from pyarrow.fs import FileType

    try:
        found = url.filesystem.get_file_info(url.bucket)
    except OSError as error:
        if not _DENIED.search(str(error)):
            raise
        log.info("The credentials may cover only a part of the bucket %s: %s", url.bucket, cause_of(error))
        return
    if found.type == FileType.NotFound:
        raise OSError("NO_SUCH_BUCKET")


def require_writable(location: str, key: str = "run_dir") -> None:
    """Writes, reads and deletes an object there, as a run will."""
    url = Url.parse(location, key)
    probe = (url / f".probe-{secrets.token_hex(4)}").path
    try:
        _require_bucket(url)
        with url.filesystem.open_output_stream(probe) as stream:
            stream.write(b"probe")
        with url.filesystem.open_input_stream(probe) as stream:
            stream.read()
        url.filesystem.delete_file(probe)
    except OSError as error:
        raise refusal(url, error, key) from error
