"""Errors, sorted by who can fix them."""

import difflib
import errno
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from rl.core.secrets import scrub

_PACKAGE = f"{Path(__file__).parents[1]}/"
_TRACEBACK_CHARACTERS = 4000


class UserError(Exception):
    """The input is wrong. The message names the place, the cause and the remedy. Exit status 2."""


class StopTraining(Exception):
    """A callback raises it, with the reason, to finish the run early. The model is evaluated, saved and written."""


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
    place = _place(error)
    text = f"{type(error).__name__}: {scrub(str(error))[:500]}"
    return f"{text} ({place})" if place else text


def _place(error: BaseException) -> str:
    """The deepest line of the user's code, or failing that of ours, or of a library's."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != "<string>"]
    frames = [frame for frame in frames if not frame.filename.startswith("<frozen")]
    outside_libraries = [frame for frame in frames if "/lib/python" not in frame.filename]
    users = [frame for frame in outside_libraries if not frame.filename.startswith(_PACKAGE)]
    candidates = users or outside_libraries or frames
    if not candidates:
        return ""
    return f"{Path(candidates[-1].filename).name}, line {candidates[-1].lineno}"


@dataclass(frozen=True)
class Crash:
    """An error in a user's code, as text that can travel to the driver."""

    error: str
    kind: str
    """The same for every occurrence of one bug, whatever the episode."""
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Crash":
        frames = error.__traceback__
        # Our frames above the user's are the same for every bug.
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            frames = frames.tb_next
        text = scrub("".join(traceback.format_exception(type(error), error, frames)))
        kind = f"{type(error).__name__} at {_place(error)}"
        return cls(scrub(describe(error)), kind, text[-_TRACEBACK_CHARACTERS:].rstrip())


def refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    """What `breakpoint()` does in a worker's process, where a prompt would wait for ever."""
    raise UserError("breakpoint() was called in a worker, which has no terminal. Add runtime=local to debug")
