"""Reading recipe files and overrides through OmegaConf, and laying them over each other."""

import importlib.util
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rl.config.section import Schedule
from rl.core.api import Env
from rl.core.errors import UserError, nearest
from rl.core.objects import ObjectName
from rl.core.plugins import RESERVED
from rl.core.text import read_text
from rl.core.typed import Typed, as_typed

Keys = tuple[str, ...]

# OmegaConf would parse every `${`, and prompts are full of them. This private-use character stands
# in for the dollar sign until `interpolate` has picked out the real references.
_DOLLAR = "\ue000"
_REFERENCE = re.compile(_DOLLAR + r"\{(oc\.env:[^{}]+|[\w.]+)\}")
VERBATIM_KEYS = {"prompt", "system", "pattern", "rubric", "principles"}
# These go to other libraries unchecked, and some accept only the built-in types of number.
_PASSED_THROUGH = {"vllm", "deepspeed"}


@dataclass
class Layers:
    """A merged recipe, and the folder that each value's relative paths start from."""

    values: dict[str, Any] = field(default_factory=dict)
    folders: dict[Keys, Path] = field(default_factory=dict)
    removed: set[Keys] = field(default_factory=set)
    files: list[Path] = field(default_factory=list)

    def add(self, values: dict[str, Any], folder: Path) -> None:
        self._merge(self.values, values, (), folder)

    def _merge(self, base: dict[str, Any], new: dict[str, Any], at: Keys, folder: Path) -> None:
        if "use" in new and base.get("use", new["use"]) != new["use"]:
            for key in set(base) - _outlasting(at):
                del base[key]
        for key, value in ((str(key), value) for key, value in new.items()):
            keys = (*at, key)
            self.folders[keys] = folder
            is_env = isinstance(value, ObjectName) and keys[-2:-1] == ("envs",)
            if is_env or (names_plugin(keys) and isinstance(value, str)):
                value = {"use": value}
            if value is None:
                base.pop(key, None)
                self.removed.add(keys)
            elif isinstance(value, dict):
                if not isinstance(base.get(key), dict):
                    # A schedule laid over a number starts from that number.
                    is_schedule = _is_number(base.get(key)) and value.keys() <= Schedule.model_fields.keys()
                    base[key] = {"value": base[key]} if is_schedule else {}
                self._merge(base[key], value, keys, folder)
            else:
                base[key] = value

    def add_file(self, path: Path, trail: tuple[Path, ...] = ()) -> None:
        if path in trail:
            circle = " -> ".join(step.name for step in (*trail, path))
            raise UserError(f"{path}: recipes extend each other in a circle: {circle}.\nRemove one `extends`.")
        values = _parse(read_text(path), str(path))
        self.files.append(path)
        self._add_over_parent(values, path.parent, str(path), (*trail, path))

    def add_dict(self, given: Mapping[str, Any]) -> None:
        """From Python. Paths are relative to the working folder, and a key at the top may be dotted."""
        values = _from_python(given, ())
        dotted = {key: values.pop(key) for key in list(values) if "." in key}
        self._add_over_parent(values, Path.cwd(), "The recipe", ())
        for key, value in dotted.items():
            self.add(_nested(key, value), Path.cwd())

    def _add_over_parent(self, values: dict[str, Any], folder: Path, place: str, trail: tuple[Path, ...]) -> None:
        if parent := values.pop("extends", None):
            if not isinstance(parent, str):
                raise UserError(f"{place}: `extends` is {parent!r}.\nGive one recipe's path or shipped name.")
            self.add_file(find_recipe(parent, folder), trail)
        self.add(values, folder)

    def add_override(self, override: str) -> None:
        key, equals, _ = override.partition("=")
        if not equals or not key:
            raise UserError(f"{override!r} is not an override.\nWrite key=value, such as learner.lr=1e-5.")
        text = _hide(override.partition("=")[2])
        try:
            values = OmegaConf.to_container(OmegaConf.from_dotlist([_hide(override)]))
            values = _spelled(values, _nested(key, yaml.load(text, yaml.BaseLoader)))
        except (yaml.YAMLError, OmegaConfBaseException):
            values = None
        quoted = text[:1] in ("'", '"')
        is_list = key.endswith("principles") and text.startswith("[")
        if key.rpartition(".")[2] in VERBATIM_KEYS and not quoted and text != "null" and not is_list:
            values = _nested(key, text)  # `prompt={question}` is text, although YAML reads a mapping.
        if not isinstance(values, dict):
            raise UserError(f"{override!r}: the value is not valid YAML.\nQuote it, as in key='\"a: b\"'.")
        self.add({str(name): value for name, value in values.items()}, Path.cwd())

    def interpolated(self) -> dict[str, Any]:
        """The values, with `${other.key}` and `${oc.env:NAME}` filled in outside prompts."""
        known = {".".join(keys) for keys in self.folders}

        def reveal(match: re.Match[str]) -> str:
            return "${" + match[1] + "}" if match[1] in known or ":" in match[1] else match[0]

        def references(key: str, text: str) -> str:
            return text if key in VERBATIM_KEYS else _REFERENCE.sub(reveal, text)

        try:
            resolved = OmegaConf.to_container(OmegaConf.create(_map(self.values, references)), resolve=True)
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            raise UserError(f"{error.full_key}: {cause}\nSet what it refers to, or write the value.") from error
        return _spelled(_map(resolved, lambda _, text: text.replace(_DOLLAR, "$")), self.values)


def shipped_recipes() -> dict[str, Path]:
    spec = importlib.util.find_spec("rl_configs")
    folders = spec.submodule_search_locations if spec else None
    return {path.stem: path for folder in folders or () for path in Path(folder).glob("*.yaml")}


def find_recipe(name: str, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    if (path / "run.json").is_file() and name not in shipped_recipes():
        raise UserError(f"{name} is a run, and not a recipe.\nName its recipe, as in: rl eval RECIPE --model {name}")
    shipped = shipped_recipes()
    if name not in shipped:
        local = [path.name for path in folder.glob("*.y*ml")]
        raise UserError(f"{name} is neither a recipe file nor a shipped recipe. {nearest(name, [*shipped, *local])}")
    return shipped[name]


def names_plugin(keys: Keys) -> bool:
    """Whether a bare string here is short for `{use: ...}`."""
    match keys[2:] if keys[:1] == ("stages",) else keys:
        case ("algorithm",) | ("algorithm", "advantage" | "loss" | "correction") | ("envs", _, "graders", _):
            return True
        case ("serve", "graders", _) | ("rollout", "transport" | "parser") | ("frozen", _, "parser"):
            return True
        case ("learner", "optimizer") | ("envs", _, "curriculum") | ("callbacks", _):
            return True
    return False


def _outlasting(keys: Keys) -> set[str]:
    """The keys that survive a change of `use`, because they are not the old plugin's options."""
    match keys[2:] if keys[:1] == ("stages",) else keys:
        case ("algorithm",):
            return {"group_size", "groups_per_step"}
        case ("envs", _):
            return set(RESERVED["env"])
        case ("envs", _, "graders", _) | ("serve", "graders", _):
            return set(RESERVED["grader"])
    return set()


def _from_python(value: Any, keys: Keys) -> Any:
    """What a recipe file would hold, with a name for each function, class or environment."""
    if isinstance(value, Mapping):
        return {str(key): _from_python(item, (*keys, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_from_python(item, keys) for item in value]
    if isinstance(value, ObjectName) or value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return _hide(os.fspath(value))
    if isinstance(value, numbers.Real):  # Also numpy's, as from a sweep.
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    is_model = hasattr(value, "save_pretrained")  # Also a tokenizer. Both can be called.
    if isinstance(value, Env) or (callable(value) and not is_model):
        return ObjectName.of(value)
    raise UserError(
        f"{'.'.join(keys)} is a {type(value).__name__}, which a recipe cannot hold.\n"
        "Give text, a number, a path, a function or an rl.Env. Give a model or a data set by its name or path."
    )


def _hide(text: str) -> str:
    return text.replace("${", _DOLLAR + "{")


def _parse(text: str, place: str) -> dict[str, Any]:
    try:
        values = OmegaConf.to_container(OmegaConf.create(_hide(text)))
        values = _spelled(values, yaml.load(_hide(text), yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{place}{line}: this is not valid YAML: {error.problem}.\n"
            "Indent with spaces, give each key once, and put text with `:`, `{` or `\\` in single quotes."
        ) from error
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise UserError(f"{place}: this is not a recipe: {error}\nSee docs/recipes.md.") from error
    if not isinstance(values, dict):
        raise UserError(f"{place}: a recipe maps keys such as `model` and `envs` to values, but this is a list.")
    return {str(key): value for key, value in values.items()}


def _nested(key: str, value: Any) -> Any:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _spelled(value: Any, spellings: Any) -> Any:
    """`value` with each number as `spellings` has it, so that a text option gets 007 and not 7."""
    if isinstance(spellings, ObjectName):  # OmegaConf kept only its text.
        return spellings
    if isinstance(value, dict) and isinstance(spellings, dict):
        spellings = _with_merged(spellings)
        return {k: v if k in _PASSED_THROUGH else _spelled(v, spellings.get(str(k))) for k, v in value.items()}
    if isinstance(value, list) and isinstance(spellings, list) and len(value) == len(spellings):
        return list(map(_spelled, value, spellings))
    if not _is_number(value) or not isinstance(spellings, str | Typed) or _DOLLAR in (text := str(spellings)):
        return value
    return as_typed(int(text) if text.isdecimal() else value, text)  # YAML would read 010 as octal.


def _with_merged(mapping: dict[str, Any]) -> dict[str, Any]:
    """`mapping` with the entries that YAML's `<<` brings in."""
    sources = mapping.get("<<", [])
    for source in sources if isinstance(sources, list) else [sources]:
        mapping = _with_merged(source) | mapping if isinstance(source, dict) else mapping
    return mapping


def _map(value: Any, change: Any, key: str = "") -> Any:
    """`value` with `change(key, text)` applied to each string in it, and with plain numbers, as OmegaConf needs."""
    if isinstance(value, Typed) and isinstance(value, int | float):
        return value + 0
    if isinstance(value, dict):
        return {k: _map(v, change, key if key in VERBATIM_KEYS else k) for k, v in value.items()}
    if isinstance(value, list):
        return [_map(item, change, key) for item in value]
    return change(key, str(value)) if isinstance(value, str) else value
