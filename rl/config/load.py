"""From a recipe's name and overrides to a validated `Recipe`."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from rl.config.grader import GraderConfig
from rl.config.implied import apply_serving, apply_stage
from rl.config.layers import Keys, Layers, find_recipe
from rl.config.operations import JobConfig
from rl.config.paths import lasting, portable
from rl.config.recipe import CorrectionConfig, Recipe
from rl.config.section import BadKey, Section, Use
from rl.config.stage import DistillConfig
from rl.core.errors import UserError, nearest
from rl.core.plugins import Plugin, path_kind, split_command
from rl.core.secrets import hide, secrets_in
from rl.workflows.pipeline.splitting import split, without_stages

S = TypeVar("S", bound=Section)

_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".xlsx", ".gz"}


def read_layers(name: str, overrides: Sequence[str], suffix: str = "") -> Layers:
    """`suffix` ends the name of the default `run_dir`."""
    path = find_recipe(name, Path.cwd())
    layers = Layers()
    layers.add({"run_dir": f"runs/{path.stem}{suffix}", "algorithm": {}}, Path.cwd())
    layers.add_file(path)
    for override in overrides:
        layers.add_override(override)
    return layers


def read_job(values: dict[str, Any]) -> JobConfig:
    """A recipe's `job`, without loading any plugin. Its secrets are hidden from here on."""
    job = validate(_WithJob, {"job": values.get("job", {})}).job
    if missing := [name for name in job.secrets if not os.environ.get(name)]:
        raise UserError(f"job.secrets: the variable {missing[0]} is not set.\nExport it, or remove it from the list.")
    hide([*secrets_in(values), *(os.environ[name] for name in job.secrets)])
    return job


class _WithJob(Section):
    job: JobConfig


def read_interpolated(name: str, overrides: Sequence[str], suffix: str = "") -> Layers:
    layers = read_layers(name, overrides, suffix)
    layers.values = layers.interpolated()
    read_job(layers.values)
    return layers


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Of a pipeline, this is what its stages have in common."""
    parts = list(split(layers := read_interpolated(name, overrides)).values())
    if len(parts) > 1 and not layers.values.get("envs"):
        raise UserError(
            "envs: this pipeline's stages share none.\n"
            "Put them at the top of the recipe, or use a stage's own: RUN/stages/NAME/config.yaml."
        )
    return build_recipe(parts[0].layers if len(parts) == 1 else without_stages(layers))


def _read_unstaged(name: str, overrides: Sequence[str], suffix: str) -> Layers:
    layers = read_interpolated(name, overrides, suffix)
    if layers.values.get("stages"):
        raise UserError("stages: this command runs none.\nAdd stages=null, and model=FOLDER for what they trained.")
    return layers


def load_serving(name: str, overrides: Sequence[str] = ()) -> Recipe:
    layers = _read_unstaged(name, overrides, "-serve")
    recipe = build_recipe(layers)
    apply_serving(recipe, corrects=("algorithm", "correction") not in layers.removed)
    return recipe


def load_tuning(name: str, overrides: Sequence[str] = ()) -> Recipe:
    return build_recipe(_read_unstaged(name, overrides, "-tune"))


def build_recipe(layers: Layers) -> Recipe:
    values = layers.values
    if any(stage["use"] == "reward_model" for stage in values.get("stages", {}).values()):
        values |= {"envs": {}, "frozen": {}}  # What it trains cannot play an episode.
    values["algorithm"] = _over_preset(values.get("algorithm", {}), layers)
    recipe = validate(Recipe, values)
    recipe.model = _anchor_model(recipe.model, layers.folders["model",])
    if isinstance(stage := recipe.stage, DistillConfig):
        stage.teacher = _anchor_model(stage.teacher, layers.folders["stages", recipe.stage_name, "teacher"])
    if (critic := recipe.critic) and critic.model:
        critic.model = _anchor_model(critic.model, layers.folders["algorithm", "critic", "model"])
    for name, frozen in recipe.local_models.items():
        frozen.model = _anchor_model(frozen.model, layers.folders["frozen", name, "model"])
    for name, stage in recipe.stages.items():
        for key, field in type(stage).model_fields.items():
            if (kind := path_kind(field.rebuild_annotation())) and (value := getattr(stage, key)):
                setattr(stage, key, _anchor_value(value, layers.folders["stages", name, key], kind))
    if (proposer := recipe.tune.proposer) and proposer.command:
        proposer.command = _anchor_value(proposer.command, layers.folders["tune", "proposer", "command"], "command")
    recipe.run_dir = str(lasting(recipe.run_dir))
    if recipe.metrics.targets:
        recipe.metrics.targets = str(lasting(recipe.metrics.targets))
    for keys, use in recipe.uses().items():
        anchor(use, keys, layers)
    if ("values" in recipe.algorithm.advantage.plugin.inputs()) != bool(recipe.algorithm.critic):
        raise UserError(
            "algorithm.critic goes with an advantage that takes `values`, such as gae, and with no other.\n"
            "Set both or neither, or choose algorithm.use=ppo."
        )
    if recipe.rollout.quantization and ("algorithm", "correction") not in layers.removed:
        # The engine samples from a slightly different policy than the one that the learner scores.
        recipe.algorithm.correction = recipe.algorithm.correction or CorrectionConfig(use="truncated")
    apply_stage(recipe)
    return recipe


def load_grader(use: str, overrides: Sequence[str] = ()) -> GraderConfig:
    """A grader outside any recipe, with `key=value` options."""
    layers = Layers()
    layers.add({"use": use}, Path.cwd())
    for override in overrides:
        layers.add_override(override)
    grader = validate(GraderConfig, layers.interpolated())
    anchor(grader, (), layers)
    return grader


def _anchor_model(name: str, folder: Path) -> str:
    found = (path for path in (folder / Path(name).expanduser(), Path(name), lasting(name)) if path.is_dir())
    return next(map(portable, found), name)


def validate(section: type[S], values: dict[str, Any]) -> S:
    try:
        return section.model_validate(values)
    except pydantic.ValidationError as error:
        raise UserError("\n".join(_explain(fault) for fault in error.errors()[:5])) from error


def _explain(fault: Any) -> str:
    keys = [str(key) for key in fault["loc"]]
    if keys[:1] == ["stages"]:
        del keys[2:3]  # pydantic names the member of the union.
    if keys[-1:] == ["value"] and fault["type"] != "missing":
        keys.pop()  # A plain number was read as a schedule.
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, BadKey):
        return f"{'.'.join([*keys, str(cause.key)])}: {cause}"
    key = ".".join(keys)
    if fault["type"] == "union_tag_invalid":
        known = fault["ctx"]["expected_tags"].replace("'", "").split(", ")
        return f"{key}.use: there is no stage named {fault['ctx']['tag']}. {nearest(fault['ctx']['tag'], known)}"
    if fault["type"] == "missing" or (fault["type"] == "too_short" and not fault["input"]):
        return f"{key} is missing or empty. Add it to the recipe; docs/recipes.md has an example."
    if fault["type"] in ("model_type", "dict_type"):
        return f"{key} is {fault['input']!r}, but must hold keys and values. See docs/recipes.md."
    return f"{key} is {fault['input']!r}. {cause or fault['msg']}."


def _over_preset(algorithm: Any, layers: Layers) -> Any:
    if not isinstance(algorithm, dict):
        return algorithm
    folder = layers.folders.get(("algorithm", "use"), Path.cwd())
    use = _anchor_use(str(algorithm.get("use", "grpo")), folder)
    preset = Plugin("algorithm", use, key="algorithm", folder=str(folder)).load()
    if not isinstance(preset, dict):
        raise UserError(
            f"algorithm.use: {use} is not a preset, which is a dict of algorithm keys.\n"
            "For a function of your own, set algorithm.loss or algorithm.advantage."
        )
    merged = Layers()
    merged.add({"algorithm": preset | {"use": use}}, folder)
    merged.add({"algorithm": algorithm | {"use": use}}, folder)
    for keys in layers.removed:
        if len(keys) == 2 and keys[0] == "algorithm" and keys[1] not in {*algorithm, "advantage", "loss", "use"}:
            merged.values["algorithm"].pop(keys[1], None)
    layers.folders = merged.folders | layers.folders
    return merged.values["algorithm"]


def anchor(use: Use, keys: Keys, layers: Layers) -> None:
    """Makes a plugin's paths independent of the file that gave them, and checks its options."""
    folder = layers.folders.get((*keys, "use"), Path.cwd())
    use.use, use._key, use._folder = _anchor_use(use.use, folder), ".".join(keys), portable(folder)
    if not callable(use.plugin.load()):
        raise UserError(f"{use._key}.use: {use.use} is not a function or a class.\nName one that is.")
    options = use.model_extra or {}
    for name, parameter in use.plugin.parameters().items():
        if name in options and (kind := path_kind(parameter.annotation)):
            options[name] = _anchor_value(options[name], layers.folders[*keys, name], kind)
    for name, value in use.plugin.checked_options().items():
        if isinstance(value, str):  # So that the stored recipe has 007, and not 7.
            options[name] = str(value)


def _anchor_use(use: str, folder: Path) -> str:
    source, _, name = use.rpartition(":")
    return f"{portable(folder / Path(source).expanduser())}:{name}" if source.endswith(".py") else use


def _anchor_value(value: Any, folder: Path, kind: str) -> Any:
    if isinstance(value, list):
        return [_anchor_value(item, folder, kind) for item in value]
    if not isinstance(value, str):
        return value
    if kind == "command":
        return shlex.join(portable(folder / w) if os.path.isfile(folder / w) else w for w in split_command(value))
    return _anchor_use(value, folder) if kind == "function" else _anchor_path(value, folder, kind == "data")


def _anchor_path(value: str, folder: Path, may_be_hub_name: bool) -> str:
    path = folder / Path(value).expanduser()
    if (
        may_be_hub_name
        and not (folder / Path(value.partition(":")[0]).expanduser()).exists()
        and path.suffix.lower() not in _DATA_SUFFIXES
    ):
        return value
    return portable(path)
