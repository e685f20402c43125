"""Keeping a second run away from a place in a bucket.

pyarrow has no conditional write, so this is no lock. It is an object that its holder keeps rewriting, and reads again
before it changes anything else.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import xxhash

from rl.core.buckets import Url, cause_of
from rl.core.errors import RunError, UserError
from rl.core.transfers import delete_object, read_object, write_object

log = logging.getLogger(__name__)

LEASE = ".lease"
RENEW_S = 5.0
EXPIRES_S = 30.0
SETTLE_S = 1.0
_BYTES = 512  # A reader asks for an object's size before its content, so every version is padded to one size.


class LeaseLost(RunError):
    """Another run has taken the place over, and this one must write nothing more."""


class Lease:
    """One process's claim to a URL. No two machines' clocks are ever compared."""

    def __init__(self, url: Url) -> None:
        self._place, self._url = url, url / LEASE
        self._token = secrets.token_hex(16)
        self._renewals = 0
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="lease", daemon=True)

    def acquire(self, warn: Callable[[str], None]) -> bool:
        """Returns whether an earlier run had left its own behind, and so may not have uploaded all that it did."""
        earlier = self._read()
        if earlier is not None:
            self._require_abandoned(earlier, warn)
        self._write()
        time.sleep(SETTLE_S)  # Of two that start together, both then read the one that wrote last.
        current = self._read() or {}
        if current.get("token") != self._token:
            raise self._refusal(current)
        self._renewing.start()
        return earlier is not None

    def require_held(self) -> None:
        current = self._read() or {}
        if current.get("token") != self._token:
            cause = f"another run ({_holder(current)}) has taken it over" if current else f"its {LEASE} was deleted"
            raise LeaseLost(f"run_dir: this run no longer writes to {self._place}, because {cause}.")

    def stop_renewing(self) -> None:
        self._released.set()
        self._renewing.join(EXPIRES_S)

    def release(self) -> None:
        self.stop_renewing()
        if (self._read() or {}).get("token") == self._token:
            delete_object(self._url)

    def _require_abandoned(self, earlier: dict[str, Any], warn: Callable[[str], None]) -> None:
        if earlier.get("machine") == _machine() and not _is_alive(earlier["pid"]):
            return
        warn(f"{self._place} was last written by {_holder(earlier)}. Watching for {EXPIRES_S:g} s if that goes on.")
        deadline = time.monotonic() + EXPIRES_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_S / 5)
            current = self._read()
            if current is None:
                return
            if current != earlier:
                raise self._refusal(current)

    def _refusal(self, other: dict[str, Any]) -> UserError:
        return UserError(
            f"run_dir: another run ({_holder(other)}) is writing {self._place}.\n"
            "Stop it, or choose another place with run_dir=URL."
        )

    def _renew(self) -> None:
        while not self._released.wait(RENEW_S):
            try:
                self.require_held()
                if not self._released.is_set():
                    self._write()
            except OSError as error:
                log.warning("The lease on %s was not renewed: %s", self._place, cause_of(error))
            except LeaseLost as error:  # The next upload finds this too, and ends the run.
                log.warning("%s", error)
                return

    def _read(self) -> dict[str, Any] | None:
        try:
            return json.loads(read_object(self._url))
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise UserError(f"run_dir: {self._url} is damaged.\nDelete it, if no run is going on there.") from error

    def _write(self) -> None:
        self._renewals += 1
        holder = {"pid": os.getpid(), "host": socket.gethostname(), "machine": _machine()}
        text = json.dumps({"token": self._token, "renewals": self._renewals, **holder})
        write_object(self._url, text.ljust(_BYTES).encode())


def _holder(lease: dict[str, Any]) -> str:
    return f"process {lease.get('pid')} on {lease.get('host')}"


def _machine() -> str:
    """The same for two processes only if each can see whether the other lives. Containers may share a host's name."""
    namespace = Path("/proc/self/ns/pid")
    parts = (socket.gethostname(), psutil.boot_time(), namespace.exists() and namespace.stat().st_ino)
    return xxhash.xxh64_hexdigest(repr(parts).encode())


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
