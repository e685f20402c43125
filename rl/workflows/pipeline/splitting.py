"""From a recipe with `stages` to a recipe for each. Beside its own options, a stage may set any key of a recipe."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.config.layers import Keys, Layers
from rl.config.recipe import Recipe
from rl.config.stage import SamplingStage
from rl.core.errors import UserError

_SHARED = Recipe.model_fields.keys() - {"stages", "run_dir", "job", "serve", "tune"}
_FOR_SAMPLING = SamplingStage.model_fields.keys() - {"gate"}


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
        for name, keys in _expanded(given, stage):
            if name in parts or (name != given and name in stages):
                raise UserError(f"stages.{name}: another stage needs this name for its data.\nRename it.")
            parts[name] = _part(layers, given, name, keys)
    return parts


def _expanded(name: str, stage: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A stage that must first sample its data is two."""
    traces = stage["use"] == "distill" and stage.get("mode") == "traces" and "teacher" in stage
    pairs = stage["use"] in ("dpo", "reward_model") and "train" not in stage and stage.get("kind") != "process"
    if not (traces or pairs):
        yield name, stage
        return
    source = f"{name}-traces" if traces else f"{name}-pairs"
    sampling = {key: value for key, value in stage.items() if key in _FOR_SAMPLING or _is_shared(key, value)}
    training = {key: value for key, value in stage.items() if key not in _FOR_SAMPLING} | {"train": source}
    if traces:
        sampling["teacher"] = training.pop("teacher")
        training = {key: value for key, value in training.items() if key != "mode"} | {"use": "sft"}
    yield source, {"use": "rejection_sampling", **sampling}
    yield name, training


def _is_shared(key: str, value: Any) -> bool:
    """`eval` is a stage's held-out file, or else the recipe's section."""
    return key in _SHARED and (key != "eval" or isinstance(value, dict))


def _part(layers: Layers, given: str, name: str, stage: dict[str, Any]) -> Part:
    own, at = without_stages(layers), ("stages", given)
    overrides = {key: value for key, value in stage.items() if _is_shared(key, value)}
    for keys in sorted(keys[2:] for keys in layers.removed if keys[:2] == at and len(keys) > 2 and keys[2] in _SHARED):
        _remove(own, keys)
    own.add(copy.deepcopy(overrides), layers.folders[at])
    own.add(
        {"stages": {name: {key: value for key, value in stage.items() if key not in overrides}}}, layers.folders[at]
    )
    for keys, folder in layers.folders.items():
        if keys[:2] == at and len(keys) > 2:
            own.folders[keys[2:] if keys[2] in overrides else ("stages", name, *keys[2:])] = folder
    options = own.values["stages"][name]
    if isinstance(options.get("teacher"), str):
        options["teacher"], own.folders["stages", name, "teacher"] = _teacher(own, name)
        if options["use"] == "rejection_sampling" and name != given:
            overrides["model"] = own.values["model"] = options.pop("teacher")
            own.folders["model",] = own.folders["stages", name, "teacher"]
    return Part(own, set(overrides))


def _remove(layers: Layers, keys: Keys) -> None:
    section: Any = layers.values
    for key in keys[:-1]:
        section = section.get(key) if isinstance(section, dict) else None
    if isinstance(section, dict):
        section.pop(keys[-1], None)
    layers.removed.add(keys)


def _teacher(layers: Layers, name: str) -> tuple[str, Path]:
    """An entry of `frozen` stands for its model, and gets no engine of its own unless an environment names it too."""
    teacher, frozen = layers.values["stages"][name]["teacher"], layers.values.get("frozen")
    if not isinstance(frozen, dict) or not isinstance(entry := frozen.get(teacher), dict) or "model" not in entry:
        return teacher, layers.folders["stages", name, "teacher"]
    if entry.get("url"):
        raise UserError(f"stages.{name}.teacher: {teacher} is an endpoint, which gives no tokens.\nUse a local model.")
    if repr(teacher) not in repr(layers.values.get("envs")):
        del frozen[teacher]
    return entry["model"], layers.folders["frozen", teacher, "model"]
