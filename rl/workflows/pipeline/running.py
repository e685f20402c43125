"""Running a chain of stages, each in a run folder of its own, and keeping the top folder's summary."""

import shutil
from pathlib import Path
from typing import Any

from rl.config.recipe import Recipe
from rl.core.disk import write_atomically
from rl.core.errors import UserError, describe
from rl.methods.recipes import method_of
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display, score_text
from rl.runs.report.lineage import lineage
from rl.runs.report.model_card import pipeline_card
from rl.runs.storage.copying import link_or_copy
from rl.runs.storage.files import remove_folder, replace_folder, to_lines
from rl.workflows.checking import prepare_all
from rl.workflows.inputs import keep_inputs
from rl.workflows.pipeline.gates import GateClosed, require_passed
from rl.workflows.pipeline.linking import Pipeline
from rl.workflows.pipeline.outdated import follow_move, why_outdated
from rl.workflows.resuming import adopt_earlier_tokens, resolve
from rl.workflows.stage import Connect, Interrupted, prepare_stage, run_stage


def train_pipeline(pipeline: Pipeline, top: RunFolder, display: Display, cluster_for: Connect) -> bool:
    """Returns whether a signal came too late to stop the last stage."""
    top.require_command("train")
    if top.recipe() and not top.stages():
        raise UserError(
            f"run_dir: {top.address()} holds a run that is no pipeline.\nChoose another, with run_dir=PATH."
        )
    display.phase("Checking every stage")
    learners = [prepared.recipe.stage_name for prepared in prepare_all(pipeline, place=True) if prepared.has_learner]
    model = pipeline.stages[(learners or list(pipeline.stages))[0]].model
    with top.locked():
        top.update_info(status="running", error=None, stages=list(pipeline.stages))
        recipes = {name: resolve(recipe) for name, recipe in pipeline.stages.items()}
        top.write_recipe(
            {"model": model, "run_dir": str(top.address()), "stages": {n: r["stages"][n] for n, r in recipes.items()}}
        )
        done: dict[str, RunFolder] = {}
        was_signalled = False
        try:
            for recipe in pipeline.stages.values():  # Now, since a step may be pruned before its stage begins.
                keep_inputs(recipe, top, display)
            for number, (name, recipe) in enumerate(pipeline.stages.items(), 1):
                if was_signalled:
                    raise Interrupted(f"Stopped before the stage {name}. The same command goes on from there.")
                display.say(f"\nStage {number} of {len(pipeline.stages)}: {name}", "bold")
                upstream = next(reversed(done.values())).info()["result"] if done else None
                done[name], was_signalled = _run_stage(top, recipe, upstream, display, cluster_for)
                done[name].fetch(done[name].data)  # A later stage may read it.
                _summarise(top, done)
                require_passed(name, recipe.stage.gate, done[name])
            _pass_on(top, pipeline)
        except BaseException as error:
            failed = isinstance(error, Exception) and not isinstance(error, GateClosed) and not _was_stopped(top)
            top.update_info(status="failed" if failed else "stopped", error=describe(error))
            raise
        top.finish()
    _show(top, display)
    return was_signalled


def _was_stopped(top: RunFolder) -> bool:
    return any(stage.info().get("status") == "stopped" for stage in top.stages().values())


def _run_stage(
    top: RunFolder, recipe: Recipe, upstream: str | None, display: Display, cluster_for: Connect
) -> tuple[RunFolder, bool]:
    run = top.stages()[recipe.stage_name]
    display.begin_again()
    follow_move(run)
    prepared = prepare_stage(recipe)
    adopt_earlier_tokens(prepared, run, display)
    resolved, data = resolve(prepared.recipe), prepared.fingerprints()
    held_out: str | None = prepared.held_out_fingerprint()
    if not method_of(recipe).runs_loop:  # Its `steps` are what it finds, and not what it is asked for.
        resolved["steps"], held_out = run.recipe().get("steps", 0), None
    if why := why_outdated(run, resolved, data, upstream, held_out):
        display.say(f"Running it again, because {why}. The old folder is now {_set_aside(top, run)}")
    elif run.info().get("status") == "finished" and resolved["steps"] <= run.recipe()["steps"]:
        display.say("It has already finished.")
        return run, False
    top.remove(top.model)  # It came from stages that are now out of date, whose folders still have it.
    return run, run_stage(prepared, display, cluster_for, run=run, upstream=upstream, held_out=held_out)


def _set_aside(top: RunFolder, run: RunFolder) -> Path | str:
    (attic := top.path / "discarded").mkdir(exist_ok=True)
    number = max((int(path.name[:3]) for path in attic.glob("[0-9][0-9][0-9]-*")), default=0) + 1
    target = attic / f"{number:03d}-{run.path.name}"
    top.move(run.path, target)
    return top.address(target)


def _summarise(top: RunFolder, done: dict[str, RunFolder]) -> None:
    """The stages' logs as one, with steps and time counted on. Scores that only one stage has stay in its folder."""
    logs: dict[str, list[dict[str, Any]]] = {"metrics": [], "evals": []}
    own: list[dict[str, Any]] = []
    steps, elapsed_s = 0, 0.0
    for name, run in done.items():
        metrics, evals = run.rows("metrics"), run.rows("evals")
        seen = {row["env"] for row in logs["evals"]}
        for log, rows in (("metrics", metrics), ("evals", [r for r in evals if r["step"] or r["env"] not in seen])):
            for row in rows:
                moved = {
                    "step": steps + row["step"] * bool(metrics),
                    "elapsed_s": elapsed_s + row["elapsed_s"],
                    "stage": name,
                }
                (own if row.get("env") == name and name not in run.recipe()["envs"] else logs[log]).append(row | moved)
        steps, elapsed_s = (
            steps + len(metrics),
            elapsed_s + max((row["elapsed_s"] for row in metrics + evals), default=0),
        )
    write_atomically(top.path / "metrics.jsonl", to_lines(logs["metrics"]))
    write_atomically(top.path / "evals.jsonl", to_lines(logs["evals"] or own))


def _pass_on(top: RunFolder, pipeline: Pipeline) -> None:
    """The last policy, or failing that the last reward model."""
    policies = pipeline.giving("policy")
    makers = policies or pipeline.giving("reward_model")
    if not makers:
        return
    remove_folder(top.partial_model)
    maker = top.stages()[makers[-1]]
    shutil.copytree(maker.fetch(maker.model), top.partial_model, copy_function=link_or_copy)
    write_atomically(top.partial_model / "README.md", pipeline_card(top, is_policy=bool(policies)))
    top.remove(top.model)  # In a bucket, the new files would otherwise land among the old.
    replace_folder(top.partial_model, top.model)


def _show(top: RunFolder, display: Display) -> None:
    display.say()
    display.table(lineage(top))
    evals = top.rows("evals")
    for env in dict.fromkeys(row["env"] for row in evals):
        rows = [row for row in evals if row["env"] == env]
        display.say(f"Held-out {env}\n  first  {score_text(rows[0])}\n  last   {score_text(rows[-1])}")
    if top.model.is_dir():
        display.say(f"Model, with its card: {top.address(top.model)}", "green")
