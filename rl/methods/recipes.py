"""Finding a stage's method, and building the stage's recipe with it."""

import inspect
from pathlib import Path
from typing import Any

from rl.config.anchoring import anchor_model, anchor_recipe, anchor_use, require_sendable
from rl.config.implied import made_repeatable, with_correction
from rl.config.layers import Layers
from rl.config.load import over_preset, validate
from rl.config.paths import portable
from rl.config.recipe import Recipe
from rl.core.errors import UserError
from rl.core.plugins import Plugin
from rl.methods.base import Method


def method_of(recipe: Recipe) -> Method:
    return recipe.stage.plugin.load()(recipe.stage_name, recipe.stage)


def find_method(name: str, use: Any, layers: Layers) -> type[Method]:
    """What the `use` of the stage `name` names."""
    folder = _folder_of(name, layers)
    if not isinstance(use, str):
        raise UserError(f"stages.{name}.use is {use!r}.\nName a method, such as sft, or write file.py:name.")
    found = Plugin("method", anchor_use(use, folder), key=f"stages.{name}", folder=str(folder)).load()
    if not (inspect.isclass(found) and issubclass(found, Method)):
        raise UserError(f"stages.{name}.use: {use} is not a method.\nName a subclass of rl.Method or rl.RowMethod.")
    return found


def _folder_of(name: str, layers: Layers) -> Path:
    return layers.folders.get(("stages", name, "use")) or layers.folders.get(("stages", name), Path.cwd())


def build_recipe(layers: Layers) -> Recipe:
    """`layers` holds at most one stage."""
    values, stages = dict(layers.values), {}
    for name, options in values.get("stages", {}).items():
        method_type, folder = find_method(name, options["use"], layers), _folder_of(name, layers)
        options = options | {"use": anchor_use(options["use"], folder)}
        stage = validate(method_type.Config, options, ("stages", name))
        for key in method_type.options_taking("policy"):
            if ("stages", name, key) in layers.folders:
                stage = stage.replace(**{key: anchor_model(getattr(stage, key), layers.folders["stages", name, key])})
        stage._folder = portable(folder)
        stages[name] = stage
        if not method_type.plays_episodes:
            values |= {"envs": {}, "frozen": {}}

    values |= {"stages": stages, "algorithm": over_preset(values.get("algorithm", {}), layers)}
    recipe = validate(Recipe, values)
    _require_envs(recipe, method_of(recipe))
    recipe = anchor_recipe(recipe, layers)
    _require_matching_critic(recipe)
    if not recipe.is_local:
        require_sendable(layers.values)

    if recipe.deterministic:
        recipe = made_repeatable(recipe)
    if recipe.rollout.quantization and ("algorithm", "correction") not in layers.removed:
        recipe = with_correction(recipe)
    return method_of(recipe).adjust(recipe)


def _require_envs(recipe: Recipe, method: Method) -> None:
    if method.needs_envs and not recipe.envs:
        raise UserError("envs: this is missing or empty. Add an environment; `rl new env NAME` writes an example.")
    for name, env in recipe.envs.items():
        if method.needs_graders and not env.graders:
            raise UserError(f"envs.{name}.graders: this is missing or empty. Add one; `rl list grader` shows them.")


def _require_matching_critic(recipe: Recipe) -> None:
    takes_values = "values" in recipe.algorithm.advantage.plugin.inputs()
    if takes_values != bool(recipe.algorithm.critic):
        raise UserError(
            "algorithm.critic goes with an advantage that takes `values`, such as gae, and with no other.\n"
            "Set both, as algorithm.use=ppo does. For an advantage without `values`, choose a preset without a critic."
        )
