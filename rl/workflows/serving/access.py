"""Who may call the server, and how often."""

import json
import os
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil

from rl.config.serving import ServeConfig
from rl.core.disk import write_atomically
from rl.core.errors import UserError
from rl.core.secrets import hide
from rl.rollout.gateway.refusal import Refusal
from rl.rollout.gateway.server import digest
from rl.runs.folder import RunFolder

RIGHTS = ("chat", "feedback", "admin")
_SHORTEST = 12

Keys = dict[str, list[str]]


def variable(right: str) -> str:
    return f"RL_{right.upper()}_KEY"


def given_keys() -> Keys:
    """Those in the environment."""
    found = {}
    for right in RIGHTS:
        if keys := [key.strip() for key in os.environ.get(variable(right), "").split(",") if key.strip()]:
            if not all(len(key) >= _SHORTEST and key.isascii() and key.isprintable() for key in keys):
                raise UserError(
                    f"{variable(right)}: a key needs at least {_SHORTEST} ASCII characters.\n"
                    "Make one with `openssl rand -hex 24`, or unset the variable to have one made."
                )
            found[right] = keys
    return found


def stored_keys(run: RunFolder) -> Keys:
    path = run.path / "keys.json"
    try:
        stored = json.loads(path.read_text()) if path.exists() else {}
        return {right: [stored[right].strip()] for right in RIGHTS if len(stored.get(right, "").strip()) >= _SHORTEST}
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} cannot be read.\nDelete it to have new keys made, or set {variable('admin')}."
        ) from error


def settle_keys(run: RunFolder) -> Keys:
    """A right that has no key in the environment gets one in the run's folder."""
    given, stored = given_keys(), stored_keys(run)
    if made := {right: [f"sk-{secrets.token_urlsafe(24)}"] for right in RIGHTS if right not in given | stored}:
        text = json.dumps({right: keys[0] for right, keys in (stored | made).items()}, indent=2) + "\n"
        write_atomically(run.path / "keys.json", text, 0o600)
    found = stored | made | given
    hide({key: True for keys in found.values() for key in keys})
    return found


class Access:
    """Limits are kept apart for each right, so that a flood of chat cannot keep out feedback or a rollback."""

    def __init__(self, keys: Keys, config: ServeConfig) -> None:
        self._config = config
        self._buckets = {
            (digest(key), right): (config.requests_per_minute, time.monotonic())
            for right in keys
            for key in keys[right]
        }
        self.in_hand = Counter[str]()

    def grants(self, key: bytes, right: str) -> bool:
        return (key, right) in self._buckets

    @contextmanager
    def admit(self, key: bytes, right: str) -> Iterator[None]:
        if not self.grants(key, right):
            if any(self.grants(key, other) for other in RIGHTS):
                raise Refusal(403, "insufficient_rights", f"This needs the {right} key.")
            raise Refusal(401, "invalid_api_key", f"Send the {right} key, as `Authorization: Bearer KEY`.")
        if self.in_hand[right] >= (most := self._config.max_concurrent):
            raise Refusal(429, "rate_limit_exceeded", f"The server is working on {most} requests, its limit.", 1)
        (left, counted), now, rate = self._buckets[key, right], time.monotonic(), self._config.requests_per_minute
        if (left := min(rate, left + (now - counted) * rate / 60)) < 1:
            text = f"A key may make {rate:g} requests a minute."
            raise Refusal(429, "rate_limit_exceeded", text, ceil((1 - left) * 60 / rate))
        self._buckets[key, right] = left - 1, now
        self.in_hand[right] += 1
        try:
            yield
        finally:
            self.in_hand[right] -= 1
