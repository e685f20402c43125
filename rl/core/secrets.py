"""Keeping keys out of logs and run folders, also where a plugin prints one or quotes it in an error."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

HIDDEN = "<secret>"

_NAME = re.compile(
    r"(^|[_-])((api|access|private)[_-]?key|(api|auth|access|bearer|hf|github|gh)[_-]token|secret(_key)?|password)$"
    r"|^(token|authorization)$",
    re.IGNORECASE,
)
_VARIABLE = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD)$")
_IN_URL = re.compile(
    r"(://[^/@:\s]*:|[?&](?:[\w-]*(?:key|token|secret)|sig)=)((?<=:)[^/@\s]+(?=@)|(?<==)[^&\s]+)", re.I
)
_SHORTEST = 12  # Shorter values, such as `EMPTY`, also occur in ordinary text.

_known: list[str] = []


def without_secrets(value: Any) -> Any:
    """A recipe, less the values of keys that are named like secrets, and the credentials in its URLs."""
    if isinstance(value, dict):
        return {k: HIDDEN if _NAME.search(str(k)) else without_secrets(v) for k, v in value.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    return scrub(_IN_URL.sub(rf"\1{HIDDEN}", value) if "://" in value else value)


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else ((name, item) for item in value):
            yield from secrets_in(item, str(key))
    elif isinstance(value, str):
        yield from [value] if _NAME.search(name) else (found[2] for found in _IN_URL.finditer(value) if "://" in value)


def hide(values: Iterable[str] = ()) -> None:
    """From now on, `scrub` removes these, and the values of variables such as OPENAI_API_KEY."""
    found = {*values, *(value for name, value in os.environ.items() if _VARIABLE.search(name))}
    spellings = {text for value in found for text in (value.strip(), json.dumps(value.strip())[1:-1])}
    _known[:] = sorted({*_known, *(text for text in spellings if len(text) >= _SHORTEST)}, key=len, reverse=True)


def hidden() -> list[str]:
    """For another process's `hide`."""
    return list(_known)


def scrub(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, HIDDEN)
    return text


class ScrubbedFile(io.TextIOWrapper):
    """Appends text to a path or a descriptor, a line at a time."""

    def __init__(self, file: Any) -> None:
        raw = open(file, "ab", closefd=not isinstance(file, int))  # noqa: SIM115
        super().__init__(raw, "utf-8", "backslashreplace", line_buffering=True)

    def write(self, text: str) -> int:
        super().write(scrub(text))
        return len(text)
