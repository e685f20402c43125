"""Making a recipe's paths independent of the file that gave them."""

import os
import shlex
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from rl.config.layers import Keys, Layers
from rl.config.paths import lasting, portable, run_location, split_step
from rl.config.recipe import Recipe
from rl.config.section import Use
from rl.core.api import Env
from rl.core.buckets import Url, is_url
from rl.core.errors import UserError, describe
from rl.core.objects import ObjectName
from rl.core.plugins import path_kind, split_command

U = TypeVar("U", bound=Use)

_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".xlsx", ".gz"}


def anchor_recipe(recipe: Recipe, layers: Layers) -> Recipe:
    """Also loads every plugin, and checks its options."""
    values: dict[Keys, Any] = {("run_dir",): str(run_location(recipe.run_dir))}
    if recipe.metrics.targets:
        values["metrics", "targets"] = str(lasting(recipe.metrics.targets))

    values |= {keys: anchor_model(name, layers.folders[keys]) for keys, name in recipe.models().items()}
    if recipe.branch:
        values["branch",] = _anchor_run(recipe.branch, layers.folders["branch",], "branch")

    keys: Keys
    for name, stage in recipe.stages.items():
        for key, field in type(stage).model_fields.items():
            keys, kind = ("stages", name, key), path_kind(field.rebuild_annotation())
            if kind and keys in layers.folders:
                values[keys] = _anchor_value(getattr(stage, key), layers.folders[keys], kind)
    if recipe.tune.proposer and recipe.tune.proposer.command:
        keys = ("tune", "proposer", "command")
        values[keys] = _anchor_value(recipe.tune.proposer.command, layers.folders[keys], "command")

    # An environment comes before its graders, which then replace those inside it.
    values |= {keys: anchor_plugin(use, keys, layers) for keys, use in recipe.uses().items()}
    for keys, value in values.items():
        recipe = recipe.with_value(keys, value)
    return recipe


def anchor_plugin(use: U, keys: Keys, layers: Layers) -> U:
    folder = layers.folders.get((*keys, "use"), Path.cwd())
    use = use.replace(use=anchor_use(use.use, folder))
    use._key, use._folder = ".".join(keys), portable(folder)
    target = use.plugin.load()
    if not callable(target) and not (use.kind == "env" and isinstance(target, Env)):
        raise UserError(f"{use._key}.use: {use.use} is not a function or a class.\nName one that is.")

    options = dict(use.model_extra or {})
    for name, parameter in use.plugin.parameters().items():
        kind = path_kind(parameter.annotation)
        if kind and name in options:
            options[name] = _anchor_value(options[name], layers.folders[*keys, name], kind)
    for name, value in use.replace(**options).plugin.checked_options().items():
        if isinstance(value, str) and not isinstance(value, ObjectName):
            options[name] = str(value)  # So that the stored recipe has 007, and not 7.
    return use.replace(**options)


def require_sendable(value: Any, keys: Keys = ()) -> None:
    """Under Ray, each object that a recipe was given is copied to other processes."""
    if isinstance(value, dict):
        for key, item in value.items():
            require_sendable(item, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            require_sendable(item, keys)
    elif isinstance(value, ObjectName):
        try:
            cloudpickle.dumps(value)
        except Exception as error:
            raise UserError(
                f"{'.'.join(keys)}: {value} cannot be sent to the workers: {describe(error)}\n"
                "Open connections, files and locks at their first use, or set runtime to local."
            ) from error


def anchor_model(name: str, folder: Path) -> str:
    """A name that is no folder, URL or `RUN@STEP` is one on the hub."""
    if not is_url(name) and (found := _find_folder(name, folder)):
        return found
    if is_url(name) or split_step(name)[1] is not None:
        return _anchor_run(name, folder, "model")
    return name


def _anchor_run(name: str, folder: Path, key: str) -> str:
    """A run that is gone keeps the name that it had, since what was made from it may still resume."""
    run, step = split_step(name)
    place = str(Url.parse(run, key)) if is_url(run) else _find_folder(run, folder) or str(lasting(run))
    return place if step is None else f"{place}@{step}"


def _find_folder(name: str, folder: Path) -> str | None:
    paths = (folder / Path(name).expanduser(), Path(name), lasting(name))
    return next((portable(path) for path in paths if path.is_dir()), None)


def anchor_use(use: str, folder: Path) -> str:
    source, _, name = use.rpartition(":")
    return f"{portable(folder / Path(source).expanduser())}:{name}" if source.endswith(".py") else use


def _anchor_value(value: Any, folder: Path, kind: str) -> Any:
    if isinstance(value, list):
        return [_anchor_value(item, folder, kind) for item in value]
    if isinstance(value, Path):
        return Path(_anchor_path(str(value), folder, False))
    if not isinstance(value, str) or isinstance(value, ObjectName):
        return value
    if kind == "command":
        return shlex.join(portable(folder / w) if os.path.isfile(folder / w) else w for w in split_command(value))
    return anchor_use(value, folder) if kind == "function" else _anchor_path(value, folder, kind == "data")


def _anchor_path(value: str, folder: Path, may_be_hub_name: bool) -> str:
    path = folder / Path(value).expanduser()
    if (
        may_be_hub_name
        and not (folder / Path(value.partition(":")[0]).expanduser()).exists()
        and path.suffix.lower() not in _DATA_SUFFIXES
        and "*" not in value
    ):
        return value
    return portable(path)
