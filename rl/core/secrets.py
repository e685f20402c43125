"""Keeping keys out of logs and run folders, also where a plugin prints one or quotes it in an error.

A variable's name does not prove that its value is a secret: PARTITION_KEY may be a word that the data is full of. So
there are two lists. Suspects are hidden in diagnostics, where hiding too much costs nothing. Only those that are surely
secrets are kept out of data, and that happens where the text enters an episode, so the files hold what was trained on.
"""

import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

HIDDEN = "<secret>"
_CREDENTIAL = re.compile(
    r"(^|[_-])((api|access|private)[_-]?key|(api|auth|access|bearer|hf|github|gh)[_-]token|secret(_key)?|password)$"
    r"|^(token|authorization)$",
    re.IGNORECASE,
)
_SUSPECT_VARIABLE = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD)$")
_IN_URL = re.compile(
    r"(://[^/@:\s]*:|[?&](?:[\w-]*(?:key|token|secret)|sig)=)((?<=:)[^/@\s]+(?=@)|(?<==)[^&\s]+)", re.I
)
_SHORTEST = 12  # Shorter values, such as `EMPTY`, also occur in ordinary text.
# A word with a number, such as customers2026, changes between letters and digits once. A generated key does so often.
_GENERATED = re.compile(
    r"(?:[A-Za-z]+\d+){3}|(?:\d+[A-Za-z]+){3}|\d{6}[A-Za-z]{6}|(?:[a-z]{1,3}[A-Z]+){5}|(?i:[b-df-hj-np-tv-xz]{8})"
)
_ALSO_WORDS = re.compile(r"(^|[_-])(secret|password)$|^token$", re.IGNORECASE)  # As in a guessing game's options.

_known: dict[str, bool] = {}
"""Each suspect, longest first, and whether it is surely a secret."""


def without_secrets(value: Any) -> Any:
    """A recipe, less the values of keys that are named like secrets, and the credentials in its URLs."""
    if isinstance(value, dict):
        return {k: HIDDEN if _CREDENTIAL.search(str(k)) else without_secrets(v) for k, v in value.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    if "://" in value:
        return scrub_data(_IN_URL.sub(rf"\1{HIDDEN}", value))
    # Later commands open what a run's recipe names. A key in base64 can begin with a slash too.
    is_path = value.startswith("/") and " " not in value and not value.startswith(tuple(_known))
    return value if is_path else scrub_data(value)


def secrets_in(value: Any, name: str = "") -> Iterator[tuple[str, bool]]:
    """What `without_secrets` would remove from a recipe, and whether each is surely a secret."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from secrets_in(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, name)
    elif isinstance(value, str) and _CREDENTIAL.search(name):
        yield value, not _ALSO_WORDS.search(name) or bool(_GENERATED.search(value))
    elif isinstance(value, str) and "://" in value:
        yield from ((found[2], True) for found in _IN_URL.finditer(value))


def hide(values: dict[str, bool] | None = None) -> None:
    """From now on these are hidden, and so are the values of variables such as OPENAI_API_KEY."""
    found = list((values or {}).items())
    for name, value in os.environ.items():
        if _SUSPECT_VARIABLE.search(name):
            found.append((value, bool(_CREDENTIAL.search(name) or _GENERATED.search(value))))

    known = dict(_known)
    for value, is_sure in found:
        as_json = json.dumps(value.strip())[1:-1]
        for spelling in (value.strip(), as_json):
            if len(spelling) >= _SHORTEST:
                known[spelling] = is_sure or known.get(spelling, False)
    _known.clear()
    _known.update(sorted(known.items(), key=lambda entry: -len(entry[0])))


def hidden() -> dict[str, bool]:
    """For another process's `hide`."""
    return dict(_known)


def scrub(text: str) -> str:
    """For logs and errors."""
    return scrub_data(text, list(_known))


def sure_secrets(unless_in: object = None) -> list[str]:
    """Text that is in the user's own task is data, whichever variable also holds it."""
    secrets = [secret for secret, is_sure in _known.items() if is_sure]
    own = repr(unless_in) if secrets else ""
    return [secret for secret in secrets if secret not in own]


def generated_secrets() -> list[str]:
    """Those that no data set holds by chance."""
    return [secret for secret in sure_secrets() if _GENERATED.search(secret)]


def scrub_data(value: T, secrets: Sequence[str] | None = None) -> T:
    """Text, or any JSON value, less the sure secrets. Only its strings can change, so it stays valid."""
    secrets = sure_secrets() if secrets is None else secrets
    scrubbed: Any = value
    if isinstance(value, str):
        for secret in secrets:
            scrubbed = scrubbed.replace(secret, HIDDEN)
    elif isinstance(value, dict) and secrets:
        scrubbed = {scrub_data(key, secrets): scrub_data(item, secrets) for key, item in value.items()}
    elif isinstance(value, list) and secrets:
        scrubbed = [scrub_data(item, secrets) for item in value]
    return scrubbed


class ScrubbedFile(io.TextIOWrapper):
    """Appends text to a path or a descriptor, a line at a time."""

    def __init__(self, file: Any) -> None:
        raw = open(file, "ab", closefd=not isinstance(file, int))  # noqa: SIM115
        super().__init__(raw, "utf-8", "backslashreplace", line_buffering=True)

    def write(self, text: str) -> int:
        super().write(scrub(text))
        return len(text)
