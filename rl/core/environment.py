"""The process that Inflight runs in, which may be a user's script or notebook, and must then be left as it was."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

_callers: list[str] = []


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def called_from(caller: Literal["command", "python"]) -> Iterator[None]:
    """Surrounds each way into Inflight. It also quiets the libraries, unless the user has set their variables."""
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_VERBOSITY": "error"}
    if not sys.stderr.isatty():
        quiet["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    _callers.append(caller)
    try:
        with environment({name: value for name, value in quiet.items() if name not in os.environ}):
            yield
    finally:
        _callers.pop()


def is_users_process() -> bool:
    """Commands call the same functions as scripts do, so it is the outermost caller that counts."""
    return _callers[:1] == ["python"]
