"""From a recipe and its overrides to validated sections. `workflows.loading` adds what the stage's method implies."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from rl.config.anchoring import anchor_plugin, anchor_use
from rl.config.grader import GraderConfig
from rl.config.layers import Keys, Layers, find_recipe
from rl.config.operations import JobConfig
from rl.config.section import BadKey, Section
from rl.core.errors import UserError
from rl.core.plugins import Plugin, forget_edited_files
from rl.core.secrets import hide, secrets_in

S = TypeVar("S", bound=Section)
RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
"""A file, the name of a shipped recipe, or a dict of the same keys."""
Override = str | Mapping[str, Any]
"""`key=value`, or a dict to lay over the recipe."""

_ERRORS_SHOWN = 5


def read_layers(recipe: RecipeSource, overrides: Sequence[Override], suffix: str = "") -> Layers:
    """`suffix` ends the name of the default `run_dir`."""
    forget_edited_files()
    layers = Layers()
    if isinstance(recipe, Mapping):
        script = Path(getattr(sys.modules["__main__"], "__file__", "python"))
        name = script.stem if script.stem.isidentifier() or script.is_file() else "python"
        layers.add({"run_dir": f"runs/{name}{suffix}", "algorithm": {}}, Path.cwd())
        layers.add_dict(recipe)
    elif isinstance(recipe, str | os.PathLike):
        path = find_recipe(os.fspath(recipe), Path.cwd())
        layers.add({"run_dir": f"runs/{path.stem}{suffix}", "algorithm": {}}, Path.cwd())
        layers.add_file(path)
    else:
        raise UserError(f"The recipe is a {type(recipe).__name__}.\nGive a file's path, a shipped name or a dict.")

    for override in overrides:
        if isinstance(override, Mapping):
            layers.add_dict(override)
        elif isinstance(override, str):
            layers.add_override(override)
        else:
            raise UserError(f'{override!r} is not an override.\nGive each by itself, as "key=value" or as a dict.')
    return layers


def read_interpolated(recipe: RecipeSource, overrides: Sequence[Override], suffix: str = "") -> Layers:
    layers = read_layers(recipe, overrides, suffix)
    layers.values = layers.interpolated()
    read_job(layers.values)
    return layers


def read_job(values: dict[str, Any]) -> JobConfig:
    """A recipe's `job`, without loading any plugin. Its secrets are hidden from here on."""
    job = validate(JobConfig, values.get("job", {}), ("job",))
    if missing := [name for name in job.secrets if not os.environ.get(name)]:
        raise UserError(f"job.secrets: the variable {missing[0]} is not set.\nExport it, or remove it from the list.")
    hide(dict(secrets_in(values)) | {os.environ[name]: True for name in job.secrets})
    return job


def load_grader(use: str, overrides: Sequence[str] = ()) -> GraderConfig:
    """A grader outside any recipe, with `key=value` options."""
    layers = Layers()
    layers.add({"use": use}, Path.cwd())
    for override in overrides:
        layers.add_override(override)
    return anchor_plugin(validate(GraderConfig, layers.interpolated()), (), layers)


def validate(section: type[S], values: Any, at: Keys = ()) -> S:
    """`at` is the section's place in the recipe, for errors."""
    try:
        return section.model_validate(values)
    except pydantic.ValidationError as error:
        lines = [_explain(fault, at) for fault in error.errors()[:_ERRORS_SHOWN]]
        if error.error_count() > _ERRORS_SHOWN:
            lines.append(f"There are {error.error_count() - _ERRORS_SHOWN} more such errors.")
        raise UserError("\n".join(lines)) from error


def _explain(fault: Any, at: Keys) -> str:
    keys = [*at, *map(str, fault["loc"])]
    if keys[-1:] == ["value"] and fault["type"] != "missing":
        keys.pop()  # A plain number was read as a schedule.
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, BadKey):
        return f"{'.'.join([*keys, str(cause.key)])}: {cause}"
    key = ".".join(keys)
    if fault["type"] == "missing" or (fault["type"] == "too_short" and not fault["input"]):
        return f"{key} is missing or empty. Add it to the recipe; docs/recipes.md has an example."
    if fault["type"] in ("model_type", "dict_type"):
        return f"{key} is {fault['input']!r}, but must hold keys and values. See docs/recipes.md."
    if (
        isinstance(fault["input"], dict)
        and "schedule" in fault["input"]
        and fault["type"] in ("float_type", "int_type")
    ):
        return f"{key} takes a number, and no schedule. docs/recipes.md lists the keys that take one."
    return f"{key} is {fault['input']!r}. {cause or fault['msg']}."


def over_preset(algorithm: Any, layers: Layers) -> Any:
    """The recipe's `algorithm`, laid over the preset that it names."""
    if not isinstance(algorithm, dict):
        return algorithm
    folder = layers.folders.get(("algorithm", "use"), Path.cwd())
    use = algorithm.get("use", "grpo")
    use = anchor_use(use if isinstance(use, str) else str(use), folder)
    preset = Plugin("algorithm", use, key="algorithm", folder=str(folder)).load()
    if not isinstance(preset, dict):
        raise UserError(
            f"algorithm.use: {use} is not a preset, which is a dict of algorithm keys.\n"
            "For a function of your own, set algorithm.loss or algorithm.advantage."
        )
    loss = algorithm.get("loss")
    if use == "async_grpo" and isinstance(loss, dict) and "use" not in loss and {"clip_low", "clip_high"} & set(loss):
        # Released recipes extend shipped ones, whose loss was `clipped` then, and set its options.
        preset = preset | {"loss": "clipped"}
    merged = Layers()
    merged.add({"algorithm": preset | {"use": use}}, folder)
    merged.add({"algorithm": algorithm | {"use": use}}, folder)
    for keys in layers.removed:
        if len(keys) == 2 and keys[0] == "algorithm" and keys[1] not in {*algorithm, "advantage", "loss", "use"}:
            merged.values["algorithm"].pop(keys[1], None)
    layers.folders = merged.folders | layers.folders
    return merged.values["algorithm"]
