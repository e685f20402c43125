"""`rl.train` and `rl train`, for a recipe of one stage or of many."""

from collections.abc import Iterator
from contextlib import contextmanager

from rl.config.load import Override, RecipeSource
from rl.config.recipe import Recipe
from rl.core.environment import called_from
from rl.core.errors import UserError
from rl.methods.recipes import method_of
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.reading import Run
from rl.runs.storage.opening import open_run, run_to_write
from rl.workflows.checking import prepare_gated
from rl.workflows.loading import load_training
from rl.workflows.pipeline.gates import require_passed
from rl.workflows.pipeline.linking import Pipeline
from rl.workflows.pipeline.running import train_pipeline
from rl.workflows.resuming import is_finished, resolve
from rl.workflows.stage import Connect, one_cluster, run_stage, take_from_other_runs


def train(recipe: RecipeSource, *overrides: Override) -> Run:
    """Runs a recipe to its end, as `rl train` does. The same call resumes it. It also works in a notebook.

    `recipe` is a file's path, a shipped name such as "quickstart", or a dict. An override is "key=value", or a dict to
    lay over the recipe. In a dict, a function, a class or an `Env` can stand wherever a plugin's name can.

    Raises `UserError` if the input is wrong, `RunError` if the run cannot go on, and `KeyboardInterrupt` once Ctrl-C
    has stopped it and it is saved.
    """
    with called_from("python"):
        display = Display()
        loaded = load_training(recipe, overrides)
        display.say(f"Run folder: {loaded.run_dir}")
        with writing(loaded, display) as run, one_cluster(display) as cluster_for:
            train_loaded(loaded, run, display, cluster_for)
        return Run.of(open_run(loaded.run_dir))


def stages_of(loaded: Recipe | Pipeline) -> list[Recipe]:
    return list(loaded.stages.values()) if isinstance(loaded, Pipeline) else [loaded]


@contextmanager
def writing(loaded: Recipe | Pipeline, display: Display) -> Iterator[RunFolder]:
    """The recipe's run folder, under a live status line."""
    stages = stages_of(loaded)
    patience_s = max(stage.learner.timeout_s for stage in stages)
    with (
        run_to_write(loaded.run_dir, patience_s, display.warn) as run,
        display.live(not any(stage.is_local for stage in stages)),
    ):
        yield run


def train_loaded(loaded: Recipe | Pipeline, run: RunFolder, display: Display, cluster_for: Connect) -> bool:
    """Returns whether a signal came too late to stop the run."""
    if isinstance(loaded, Pipeline):
        return train_pipeline(loaded, run, display, cluster_for)
    return _train_stage(loaded, run, display, cluster_for)


def _train_stage(recipe: Recipe, run: RunFolder, display: Display, cluster_for: Connect) -> bool:
    run.require_command("train")
    if run.stages():
        raise UserError(
            f"run_dir: {run.address()} holds a pipeline, but this recipe is none.\nChoose another, with run_dir=PATH."
        )
    display.phase("Checking the recipe, the data and the graders")
    # Before the folder exists, so that a recipe that is refused leaves nothing behind.
    prepared = prepare_gated(recipe, {})
    has_steps = method_of(recipe).runs_loop
    was_signalled = False
    if not (has_steps and is_finished(run, resolve(prepared.recipe), display)):
        if take_from_other_runs(recipe, prepared, run, display):
            prepared = prepare_gated(recipe, {})
        was_signalled = run_stage(prepared, display, cluster_for, run=run)
    require_passed(recipe.stage_name, recipe.stage.gate, run)
    return was_signalled
