"""Loading a recipe for each command. What comes back is frozen."""

from collections.abc import Sequence

from rl.config.implied import for_serving, with_correction
from rl.config.layers import Layers
from rl.config.load import Override, RecipeSource, read_interpolated
from rl.config.paths import run_location
from rl.config.recipe import Recipe
from rl.core.buckets import is_url
from rl.core.errors import UserError
from rl.methods.recipes import build_recipe
from rl.workflows.pipeline.linking import Pipeline, in_stage
from rl.workflows.pipeline.splitting import split, without_stages


def load_training(recipe: RecipeSource, overrides: Sequence[Override] = ()) -> Recipe | Pipeline:
    layers = read_interpolated(recipe, overrides)
    parts = split(layers)
    if len(parts) < 2:
        return build_recipe(next((part.layers for part in parts.values()), without_stages(layers)))

    pipeline = Pipeline(run_location(str(layers.values["run_dir"])))
    for name, part in parts.items():
        try:
            pipeline.add(name, part, list(parts))
        except UserError as error:
            raise in_stage(name, error) from error
    return pipeline


def load_recipe(recipe: RecipeSource, overrides: Sequence[Override] = ()) -> Recipe:
    """Of a pipeline, this is what its stages have in common."""
    layers = read_interpolated(recipe, overrides)
    parts = list(split(layers).values())
    if len(parts) > 1 and not layers.values.get("envs"):
        raise UserError(
            "envs: this pipeline's stages share none.\n"
            "Put them at the top of the recipe, or use a stage's own: RUN/stages/NAME/config.yaml."
        )
    return build_recipe(parts[0].layers if len(parts) == 1 else without_stages(layers))


def load_serving(recipe: RecipeSource, overrides: Sequence[Override] = ()) -> Recipe:
    layers = _read_unstaged(recipe, overrides, "-serve")
    served = for_serving(build_recipe(layers))
    if ("algorithm", "correction") in layers.removed:
        return served
    return with_correction(served)  # Replies come from the served version, which is always some steps behind.


def load_tuning(recipe: RecipeSource, overrides: Sequence[Override] = ()) -> Recipe:
    return build_recipe(_read_unstaged(recipe, overrides, "-tune"))


def _read_unstaged(recipe: RecipeSource, overrides: Sequence[Override], suffix: str) -> Layers:
    layers = read_interpolated(recipe, overrides, suffix)
    if layers.values.get("stages"):
        raise UserError("stages: this command runs none.\nAdd stages=null, and model=FOLDER for what they trained.")
    if layers.values.get("branch"):
        raise UserError("branch: only `rl train` makes one.\nAdd branch=null, and model=RUN@STEP for those weights.")
    if is_url(layers.values["run_dir"]):
        raise UserError("run_dir: this command cannot keep its run in a bucket.\nGive a folder, with run_dir=PATH.")
    return layers
