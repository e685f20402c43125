"""`branch`: filling a new run's folder with another run's checkpoint and history, so that the new run resumes it."""

import math
import time
from dataclasses import dataclass
from typing import Any

from rl.config.recipe import Recipe
from rl.core.buckets import is_url
from rl.core.disk import write_atomically
from rl.core.errors import UserError
from rl.runs.changes import Change
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.checkpoints import MANIFEST, STATE, Checkpoint
from rl.runs.storage.copying import copy_files, link_or_copy
from rl.runs.storage.files import read_lines, to_lines
from rl.runs.storage.opening import existing_run
from rl.trainer.prepared import Prepared
from rl.workflows.kept_steps import open_step
from rl.workflows.resuming import changed_data, has_earlier_tokens, inputs_of, recipe_changes, resolve

_UNREMARKABLE = ("branch", "metrics.targets")
"""Keys that follow from where the two runs are."""
_INHERITED = ("dtype", "gives", "data", "rendering", "model_revision")
"""From `run.json`. Resuming compares some, and the others let the first checkpoint be exported before any step."""


@dataclass(frozen=True)
class Branch:
    """The checkpoint that a new run begins from, and how its recipe differs from that of the checkpoint's run."""

    source: RunFolder
    checkpoint: Checkpoint
    changes: list[Change]


def pending_branch(prepared: Prepared) -> Branch | None:
    """Raises if the branch cannot be made. None once it has been, since its source is then no longer needed."""
    recipe = prepared.recipe
    if not recipe.branch or _has_begun(recipe):
        return None
    source, step = open_step(recipe.branch, "branch")
    checkpoint = _checkpoint_of(source, step)
    changes = [change for change in recipe_changes(source, resolve(recipe)) if change.key not in _UNREMARKABLE]

    refused = [str(change) for change in changes if change.corrupts and change.key != "seed"]
    if not has_earlier_tokens(prepared, source):
        refused += changed_data(prepared, source)
    if refused:
        raise UserError(
            f"branch: step {checkpoint.step} of {source.address()} cannot go on with these changes:\n  "
            + "\n  ".join(refused)
            + f"\nUndo them. To take only its weights, write model={source.address()}@{checkpoint.step} instead."
        )
    if recipe.steps <= checkpoint.step:
        raise UserError(
            f"steps is {recipe.steps}, but a branch counts on from step {checkpoint.step}, so nothing would be "
            f"trained.\nRaise it, as in steps={2 * checkpoint.step}."
        )
    return Branch(source, checkpoint, changes)


def _has_begun(recipe: Recipe) -> bool:
    run = existing_run(recipe.run_dir)
    if not run:
        return False
    has_progress = bool(run.checkpoints.all()) or run.model.exists()
    if (run.info().get("branch") or {}).get("name") == recipe.branch:
        return has_progress
    if has_progress or run.stages() or run.is_locked() or run.rows("metrics"):
        raise UserError(
            f"run_dir: {run.address()} holds a run that is not a branch of {recipe.branch}.\n"
            "A branch needs a folder of its own. Add run_dir=PATH."
        )
    return False


def _checkpoint_of(source: RunFolder, step: int | None) -> Checkpoint:
    """No step means the newest."""
    address, info = source.address(), source.info()
    if stages := source.stages():
        example = source.address(list(stages.values())[-1].path)
        raise UserError(f"branch: {address} is a pipeline.\nName one of its stages' folders, as in {example}@STEP.")
    trains = source.holds_policy() or source.stage_use() == "reward_model"
    if info.get("command", "train") != "train" or not trains:
        raise UserError(f"branch: {address} is not a run of `rl train` that trains a model.\nName one that is.")
    saved = source.checkpoints.all()
    found = next((checkpoint for checkpoint in saved if step in (None, checkpoint.step)), None)
    if not found:
        steps = ", ".join(str(checkpoint.step) for checkpoint in reversed(saved))
        have = f"has checkpoints of steps {steps}" if saved else "has no checkpoint"
        raise UserError(
            f"branch: {address} {have}, and only a checkpoint holds the optimizer's state.\n"
            "Choose one of those, or take only a step's weights with model=RUN@STEP. "
            "checkpoint.every and checkpoint.keep decide which checkpoints a run has."
        )
    return found


def seed_branch(branch: Branch, prepared: Prepared, run: RunFolder, display: Display) -> None:
    """`run` must be locked. The checkpoint comes last, so if this is cut short, the same command does it again."""
    source, checkpoint, recipe = branch.source, branch.checkpoint, prepared.recipe
    told = f"Branching from step {checkpoint.step} of {source.address()}"
    display.say(f"{told} into {run.path.name}" + "".join(f"\n  changed {change}" for change in branch.changes))
    if fault := checkpoint.damage():
        raise UserError(f"branch: {recipe.branch} is damaged, or was pruned meanwhile: {fault}.\nUse another step.")
    try:
        state = checkpoint.state()
        if any(change.key == "seed" for change in branch.changes):
            _begin_next_epoch(state["source"], prepared)

        origin: dict[str, Any] = {"name": recipe.branch, "run": str(source.address()), "step": checkpoint.step}
        origin |= {"id": source.info().get("id"), "changes": [change._asdict() for change in branch.changes]}
        inherited = {key: value for key, value in source.info().items() if key in _INHERITED}
        run.update_info(status="stopped", error=None, branch=origin, inputs=inputs_of(recipe), **inherited)
        run.write_recipe(resolve(recipe))
        _copy_history(source, run, checkpoint.step)
        event = {"time": round(time.time(), 3), "step": checkpoint.step, "kind": "branch", "text": f"{told}."}
        run.append("events", [event])
        _copy_checkpoint(checkpoint, run, state)
    except FileNotFoundError as error:
        raise UserError(f"branch: {recipe.branch} was pruned while it was copied.\nUse another step.") from error


def _begin_next_epoch(source_state: dict[str, Any], prepared: Prepared) -> None:
    """A seed sets each epoch's order. Going on within an epoch in another order would draw some of its tasks twice."""
    order = source_state.get("ledger", {}).get("mixture", source_state)
    if "drawn" not in order:
        raise UserError(
            "seed: this stage's method keeps its own order of batches, so a branch cannot change the seed.\n"
            "Use the seed of the run that it branches from."
        )
    for name, drawn in order["drawn"].items():
        size = len(prepared.examples) or len(prepared.train[name].ids)
        order["drawn"][name] = math.ceil(drawn / size) * size


def _copy_history(source: RunFolder, run: RunFolder, step: int) -> None:
    """Training episodes and their token metrics stay with the source: they can be large, and training reads none."""
    for log in ("metrics", "evals", "ledger", "timeline", "versions"):
        rows = read_lines(source.fetch(source.path / f"{log}.jsonl"))
        write_atomically(run.path / f"{log}.jsonl", to_lines(row for row in rows if row["step"] <= step))

    def is_inherited(event: dict[str, Any]) -> bool:
        # A rollback to before the checkpoint is its history, whenever it came. The tasks that it blamed stay blamed.
        is_earlier = event["to"] < step if event["kind"] == "rollback" else event["step"] <= step
        return is_earlier and event["kind"] != "start"

    write_atomically(run.path / "events.jsonl", to_lines(filter(is_inherited, source.rows("events"))))
    for evaluated in {row["step"] for row in run.rows("evals")}:
        episodes, own = (folder.episodes_path(evaluated, "eval_episodes") for folder in (source, run))
        if episodes.exists() and not own.exists():
            own.parent.mkdir(exist_ok=True)
            link_or_copy(episodes, own)
    run.sync()


def _copy_checkpoint(checkpoint: Checkpoint, run: RunFolder, state: dict[str, Any]) -> None:
    partial = run.checkpoints.begin(checkpoint.step)
    if is_url(partial.learner):
        run.upload()  # Objects without a run.json beside them would make the place look like someone else's.
    copy_files(checkpoint.learner, partial.learner)
    for path in checkpoint.path.iterdir():
        if path.is_file() and path.name not in (MANIFEST, STATE):
            link_or_copy(path, partial.path / path.name)
    run.checkpoints.commit(partial, state)
