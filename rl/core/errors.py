"""Errors, sorted by who can fix them."""

import difflib
import errno
import traceback
from collections.abc import Iterable


class UserError(Exception):
    """The input is wrong. The message names the place, the cause and the remedy. Exit status 2."""


class RunError(Exception):
    """The run cannot go on, for the reason in the message. Exit status 1."""


class EngineLost(RunError):
    """An engine failed or stopped answering while it had requests."""


class NoWeights(RunError):
    """The learner, or an engine that relays for it, did not answer a request for weights."""


class DiskFull(RunError):
    """Starting an actor again would not help, and nothing more can be saved."""


class InfrastructureError(Exception):
    """Something that a plugin relies on failed. The reply is not to blame, so it is not scored."""


class Outage(InfrastructureError):
    """A service that a grader needs is down for now. The run pauses, and the episode is graded again."""


class ContextOverflow(Exception):
    """The conversation leaves no room for a reply. Left uncaught, it ends the episode as truncated."""


class NotLoaded(BaseException):
    """A plugin called a local frozen model during a check. Not an `Exception`, so that it passes through the plugin."""


class Superseded(Exception):
    """The publisher has replaced the version being fetched. Fetch the newest one instead."""


class TransferFault(Exception):
    """Weights did not arrive whole from the learner's device. It is `lasting` if another try would fail too."""

    def __init__(self, cause: str, lasting: bool) -> None:
        super().__init__(cause, lasting)
        self.cause, self.lasting = cause, lasting


class MissingColumn(KeyError):
    """A plugin read a column that the task's row lacks."""

    def __str__(self) -> str:
        return str(self.args[0])


# What a reply cannot plausibly cause. A timeout, or another OSError, can follow from what a reply says.
INFRASTRUCTURE = (InfrastructureError, ConnectionError, MissingColumn)
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, DiskFull) or (isinstance(error, OSError) and error.errno in FULL_DISK)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or else all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from; remove it."


def describe(error: BaseException) -> str:
    """One line: the error, and where it was raised."""
    if isinstance(error, UserError | RunError | MissingColumn):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    own = [frame for frame in frames if "/lib/python" not in frame.filename] or frames
    place = f" ({own[-1].filename.rpartition('/')[2]}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error)[:500]}{place}"
