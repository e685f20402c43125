"""The `select` stage: the best step of some runs or stages, passed on as a model."""

from pathlib import Path
from typing import Any

from rl.config.paths import lasting
from rl.config.recipe import Recipe
from rl.config.stage import SelectConfig
from rl.core.errors import UserError
from rl.runs.analysis.choice import Candidate
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.files import remove_folder, replace_folder
from rl.trainer.extraction import extract
from rl.workflows.selection import candidates_of, decide, goal_of
from rl.workflows.stage import resolve


def sources(recipe: Recipe) -> list[Path]:
    assert isinstance(recipe.stage, SelectConfig)
    if not recipe.stage.among:
        raise UserError(
            f"stages.{recipe.stage_name}.among: no stage trains before it.\nName run folders to choose from."
        )
    return list(map(lasting, recipe.stage.among))


def run_selection(recipe: Recipe, display: Display, **info: Any) -> None:
    stage = recipe.stage
    assert isinstance(stage, SelectConfig)
    candidates, places, offset = list[Candidate](), dict[int, tuple[RunFolder, int]](), 0
    for source in map(RunFolder.open, sources(recipe)):  # Their steps are numbered on, one after another.
        own = [candidate for candidate in candidates_of(source) if candidate.step or not offset]
        for candidate in own:
            places[offset + candidate.step] = source, candidate.step
            candidate.step += offset
        numbers = ", ".join(f"{c.step} (its {c.step - offset})" if offset else str(c.step) for c in own)
        display.say(f"From {source.path.name}: step{'s' * (len(own) > 1)} {numbers}")
        candidates, offset = candidates + own, own[-1].step
    limits = stage.max_regression
    regressions = [f"{env}={fall}" for env, fall in limits.items()] if isinstance(limits, dict) else [str(limits)]
    goal = goal_of(
        candidates, [f"{env}={weight}" for env, weight in stage.objective.items()], regressions, stage.max_tokens
    )
    leader = decide(candidates, goal, display).leader
    assert leader
    run, (source, step) = RunFolder(Path(recipe.run_dir)), places[leader.step]
    run.require_command("train")
    if run.recipe() and run.stage_use() != "select":
        raise UserError(f"run_dir: {run.path} is another run, whose model would be replaced.\nChoose another folder.")
    with run.locked():
        run.update_info(status="running", **info)
        run.write_recipe(resolve(recipe) | {"steps": leader.step})
        run.rewind(-1)
        remove_folder(run.partial_model)
        extract(source, step, run.partial_model, merged=True)
        replace_folder(run.partial_model, run.model)
        for candidate in (candidates[0], leader):
            shared = (row for env, row in candidate.rows.items() if all(env in other.rows for other in candidates))
            run.append("evals", [row | {"step": candidate.step, "elapsed_s": 0} for row in shared])
        run.finish(chosen=f"step {step} of {source.path.name}")
    display.say(f"The choice, {source.path.name}'s own step {step}, is in {run.model}", "green")
