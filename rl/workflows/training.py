"""`rl train` and `rl check`, for a recipe of one stage or of many."""

from pathlib import Path

from rl.config.recipe import Recipe
from rl.config.stage import SelectConfig
from rl.core.errors import UserError
from rl.methods.select import run_selection, sources
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.trainer.prepared import Prepared
from rl.workflows import stage as session
from rl.workflows.pipeline.gates import require_passed
from rl.workflows.pipeline.linking import Pipeline, in_stage
from rl.workflows.pipeline.running import prepare_stages, train_pipeline


def train(plan: Recipe | Pipeline, display: Display) -> None:
    display.say(f"Run folder: {plan.run_dir}")
    with display.live(), session.one_cluster(display) as cluster_of:
        if isinstance(plan, Pipeline):
            train_pipeline(plan, display, cluster_of)
            return
        if isinstance(plan.stage, SelectConfig):
            run_selection(plan, display)
        else:
            session.train(plan, display, cluster_of)
        require_passed(plan, RunFolder(Path(plan.run_dir)))


def prepare_all(plan: Recipe | Pipeline) -> list[Prepared]:
    if isinstance(plan, Pipeline):
        return prepare_stages(plan)
    if isinstance(plan.stage, SelectConfig):
        for path in sources(plan):
            RunFolder.open(path)
        return []
    return [session.prepare_without_models(plan)]


def check(plan: Recipe | Pipeline, display: Display, rewards: bool = False, hardware: bool = False) -> None:
    with session.one_cluster(display) as cluster_of:
        for prepared in prepare_all(plan):
            name = prepared.recipe.stage_name
            if isinstance(plan, Pipeline):
                display.say(f"\nStage {name}", "bold")
            # A model that a stage has yet to make cannot be tried.
            is_ready = not any(frozen._pending for frozen in prepared.recipe.frozen.values())
            if rewards and not is_ready:
                display.warn("Its rewards cannot be audited, since an earlier stage trains their model.")
            try:
                session.check(prepared, display, rewards and is_ready, hardware, cluster_of)
            except UserError as error:
                raise in_stage(name, error) if isinstance(plan, Pipeline) else error from None
    verb = "serve" if isinstance(plan, Recipe) and plan.serves else "train"
    display.say(f"The recipe is ready to {verb}. Its run folder is {plan.run_dir}", "green")
