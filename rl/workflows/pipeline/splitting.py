"""From a recipe with `stages` to a recipe for each. Beside its own options, a stage may set any key of a recipe."""

import copy
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.config.layers import Keys, Layers
from rl.core.errors import UserError
from rl.methods.base import RECIPE_KEYS, Method, Substage, is_recipe_key
from rl.methods.recipes import find_method


@dataclass
class Part:
    """One stage's recipe, before validation."""

    layers: Layers
    own: set[str] = field(default_factory=set)
    """The keys of a recipe that the stage set for itself."""


def without_stages(layers: Layers) -> Layers:
    values = {key: value for key, value in layers.values.items() if key != "stages"}
    return Layers(copy.deepcopy(values), dict(layers.folders), set(layers.removed))


def split(layers: Layers) -> dict[str, Part]:
    """`layers` must have been interpolated, so that `${model}` in a stage is the recipe's own."""
    stages, parts = layers.values.get("stages") or {}, dict[str, Part]()
    if not isinstance(stages, dict):
        raise UserError("stages must give each stage a name, as in: stages: {warm: {use: sft, train: chats.jsonl}}")
    for given, stage in stages.items():
        stage = {"use": stage} if isinstance(stage, str) else stage
        if not re.fullmatch(r"\w[\w-]*", given) or not isinstance(stage, dict) or "use" not in stage:
            raise UserError(
                f"stages.{given} needs a name of letters, digits, - and _, and a `use`.\nSee docs/stages.md."
            )
        method = find_method(given, stage["use"], layers)
        for substage in method.expand(given, stage):
            if substage.name in parts or (substage.name != given and substage.name in stages):
                raise UserError(f"stages.{substage.name}: another stage needs this name for its data.\nRename it.")
            parts[substage.name] = _part(layers, given, substage, method)
    return parts


def _part(layers: Layers, given: str, substage: Substage, method: type[Method]) -> Part:
    """`given` is the stage's name in the recipe, where its folders and removed keys are recorded."""
    own, at, name = without_stages(layers), ("stages", given), substage.name
    overrides = {key: value for key, value in substage.keys.items() if is_recipe_key(key, value)}
    options = {key: value for key, value in substage.keys.items() if key not in overrides}

    for keys in sorted(layers.removed):
        if keys[:2] == at and len(keys) > 2 and keys[2] in RECIPE_KEYS:
            _remove(own, keys[2:])
    own.add(copy.deepcopy(overrides), layers.folders[at])
    own.add({"stages": {name: options}}, layers.folders[at])
    for keys, folder in layers.folders.items():
        if keys[:2] == at and len(keys) > 2:
            moved = keys[2:] if keys[2] in overrides else ("stages", name, *keys[2:])
            own.folders[moved] = folder

    options = own.values["stages"][name]
    for key in method.options_taking("policy"):
        if isinstance(options.get(key), str):
            options[key], own.folders["stages", name, key] = _named_model(own, name, key)
    if substage.model_option:
        overrides["model"] = own.values["model"] = options.pop(substage.model_option)
        own.folders["model",] = own.folders["stages", name, substage.model_option]
    return Part(own, set(overrides))


def _remove(layers: Layers, keys: Keys) -> None:
    section: Any = layers.values
    for key in keys[:-1]:
        section = section.get(key) if isinstance(section, dict) else None
    if isinstance(section, dict):
        section.pop(keys[-1], None)
    layers.removed.add(keys)


def _named_model(layers: Layers, stage: str, key: str) -> tuple[str, Path]:
    """An entry of `frozen` stands for its model, and gets no engine of its own unless an environment names it too."""
    name, frozen = layers.values["stages"][stage][key], layers.values.get("frozen")
    entry = frozen.get(name) if isinstance(frozen, dict) else None
    if not isinstance(entry, dict) or "model" not in entry:
        return name, layers.folders["stages", stage, key]
    if entry.get("url"):
        raise UserError(f"stages.{stage}.{key}: {name} is an endpoint, which gives no tokens.\nUse a local model.")
    if repr(name) not in repr(layers.values.get("envs")):
        del layers.values["frozen"][name]
    return entry["model"], layers.folders["frozen", name, "model"]
