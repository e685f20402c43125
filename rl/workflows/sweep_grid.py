"""The settings of a sweep: from the values that are varied to each run's overrides and folder."""

import itertools
import json
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from rl.config.layers import names_plugin
from rl.config.load import Override
from rl.core.errors import UserError
from rl.core.objects import ObjectName
from rl.core.secrets import scrub, without_secrets

Vary = Mapping[str, Iterable[Any]] | Sequence[str]
"""Each key with its values, or texts such as `learner.lr=1e-5,2e-5`."""

_EXAMPLE = "As in: --vary learner.lr=1e-5,2e-5"
_DECIMAL = re.compile(r"[+-]?(\d+\.\d*|\.\d+|\d+(?=e))(e[+-]?\d+)?", re.IGNORECASE)
_VALUE_CHARACTERS, _NAME_CHARACTERS = 32, 120
_OF_THE_SWEEP = {
    "run_dir": "the sweep gives each run a folder within it",
    "extends": "a sweep has one recipe",
}


@dataclass(frozen=True)
class Value:
    """One of the values of a varied key."""

    key: str
    text: str
    """As the table shows it."""
    override: Override = field(compare=False)

    @property
    def name(self) -> str:
        """For a folder. `1e-5` and `0.00001` have the same, so that either finds the run that the other began."""
        text = repr(float(self.text)) if _DECIMAL.fullmatch(self.text) else self.text
        return f"{self.key}={_for_a_folder(text, _VALUE_CHARACTERS)}"

    @property
    def names_a_plugin(self) -> bool:
        keys = tuple(self.key.split("."))
        return keys[-1] == "use" or names_plugin(keys)


@dataclass(frozen=True)
class Setting:
    """One value of each varied key."""

    values: tuple[Value, ...]

    def __str__(self) -> str:
        return " ".join(f"{value.key}={value.text}" for value in self.values)

    def folder(self, seed: int) -> str:
        """It depends on nothing else, so a sweep with more values, or other flags first, finds its earlier runs."""
        names = "_".join(sorted(value.name for value in self.values))
        return "_".join(filter(None, (_for_a_folder(names, _NAME_CHARACTERS), f"seed={seed}")))

    def over(self, fixed: Sequence[Override]) -> list[Override]:
        """Changing a plugin drops the options of the one before. So it comes first, and all others apply to it."""
        plugins = sorted((value for value in self.values if value.names_a_plugin), key=lambda value: len(value.key))
        others = [value for value in self.values if not value.names_a_plugin]
        chosen = [value.override for value in plugins]
        # Again after `fixed`, since a varied value wins over a fixed one.
        return [*chosen, *fixed, *chosen, *(value.override for value in others)]


def read_axes(vary: Vary) -> dict[str, list[Value]]:
    given: Sequence[str] = [vary] if isinstance(vary, str) else [] if isinstance(vary, Mapping) else vary
    pairs = [_from_text(text) for text in given]
    if isinstance(vary, Mapping):
        pairs = [(key, _from_python(key, values)) for key, values in vary.items()]
    axes: dict[str, list[Value]] = {}
    for key, values in pairs:
        if key in _OF_THE_SWEEP:
            raise UserError(f"--vary {key}: {_OF_THE_SWEEP[key]}, so this cannot be varied.\nRemove it.")
        if key in axes:
            raise UserError(f"--vary {key} is given twice.\nGive all its values at once, with commas between them.")
        if not values:
            raise UserError(f"--vary {key} has no values.\n{_EXAMPLE}")
        _require_distinct(values)
        axes[key] = values
    return axes


def settings_of(axes: dict[str, list[Value]]) -> list[Setting]:
    """Every combination. Without any axis, there is one."""
    return [Setting(values) for values in itertools.product(*axes.values())]


def _require_distinct(values: list[Value]) -> None:
    for one, other in itertools.combinations(values, 2):
        if one.name == other.name:
            raise UserError(
                f"--vary {one.key}: {one.text} and {other.text} would share a folder.\n"
                "Give each value once. From Python, give each function a name of its own."
            )


def _from_text(text: str) -> tuple[str, list[Value]]:
    key, equals, listed = text.partition("=")
    if not key or not equals:
        raise UserError(f"--vary {text}: give a key and its values.\n{_EXAMPLE}")
    parts = _split(listed, key)
    if "" in parts:
        raise UserError(f'--vary {key}: one of its values is empty.\nRemove the comma, or write "" or null.')
    return key, [Value(key, _without_secret(key, part), f"{key}={part}") for part in parts]


def _split(listed: str, key: str) -> list[str]:
    """At each comma that is outside brackets and quotes, as YAML has them."""
    parts, start, depth, quote, is_escaped = [], 0, 0, "", False
    for at, character in enumerate(listed):
        if is_escaped:
            is_escaped = False
        elif quote:
            is_escaped = character == "\\" and quote == '"'
            quote = "" if character == quote else quote
        elif character in "'\"":
            # Within a word it is an apostrophe. After a closing ', it makes YAML's '' and the text goes on.
            before = listed[start:at].rstrip()[-1:]
            quote = character if before in ("", "[", "{", ",", ":") or before == character == "'" else ""
        elif character in "[{":
            depth += 1
        elif character in "]}":
            depth = max(0, depth - 1)
        elif character == "," and not depth:
            parts.append(listed[start:at].strip())
            start = at + 1
    if quote or depth:
        raise UserError(f"--vary {key}: a bracket or a quote is never closed.\nClose it, or quote the whole value.")
    return [*parts, listed[start:].strip()]


def _from_python(key: str, values: Any) -> list[Value]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise UserError(f"vary: {key} is {values!r}.\nGive a list of its values.")
    return [Value(key, _without_secret(key, _text_of(value)), {key: value}) for value in values]


def _text_of(value: Any) -> str:
    if value is None or isinstance(value, bool | Mapping | list | tuple):
        return json.dumps(value, default=_text_of)
    if isinstance(value, numbers.Real):  # Also numpy's.
        return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
    has_own_text = type(value).__str__ is not object.__str__  # Otherwise it holds an address, which changes.
    return str(value) if has_own_text and not callable(value) else ObjectName.of(value).strip("<>")


def _without_secret(key: str, text: str) -> str:
    name = key.rpartition(".")[2]
    if scrub(text) != text or without_secrets({name: text}) != {name: text}:
        raise UserError(
            f"--vary {key}: a value holds a secret, and would be part of a folder's name.\n"
            "Put it in a variable, and write '${oc.env:NAME}' in the recipe."
        )
    return text


def _for_a_folder(text: str, most: int) -> str:
    """Text that had to be changed or cut gets a hash, so that two values never come to the same name."""
    safe = re.sub(r"[^\w.=+-]+", "-", text, flags=re.ASCII)
    if safe == text and len(text) <= most:
        return text
    return f"{safe[-most:].strip('-.')}-{xxhash.xxh32_hexdigest(text.encode(errors='backslashreplace'))}"
