"""What a folder's earlier contents mean for the stage that is about to run there."""

from pathlib import Path
from typing import Any

import xxhash

from rl.config.recipe import Recipe
from rl.config.stored import with_keys_of
from rl.core.errors import UserError
from rl.core.secrets import without_secrets
from rl.runs.changes import Change, changes
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.checkpoints import Checkpoint
from rl.trainer.prepared import Prepared
from rl.workflows.inputs import restore_references
from rl.workflows.result import show_result

RENDERING = 2
"""In `run.json`. Raise it when the same row comes to give other tokens."""
_DECIDE_TOKENS = ("model", "stages", "envs")


def resolve(recipe: Recipe) -> dict[str, Any]:
    """The recipe as `config.yaml` holds it."""
    resolved = recipe.model_dump(mode="json")
    restore_references(resolved, recipe)
    return without_secrets(resolved)


def inputs_of(recipe: Recipe) -> dict[str, str]:
    """For `run.json`: the keys whose models are steps of other runs."""
    return {".".join(keys): reference for keys, reference in recipe.references.items()}


def plugin_digests(recipe: Recipe) -> dict[str, str]:
    """For each plugin that is a file of the user's, by its key."""
    files = {".".join(keys): use.use.rpartition(":")[0] for keys, use in recipe.uses().items()}
    return {
        key: xxhash.xxh3_64_hexdigest(Path(file).read_bytes()) for key, file in files.items() if file.endswith(".py")
    }


def recipe_changes(run: RunFolder, resolved: dict[str, Any]) -> list[Change]:
    if not run.recipe():
        return []
    return changes(with_keys_of(run.recipe(), resolved), resolved)


def is_finished(run: RunFolder, resolved: dict[str, Any], display: Display) -> bool:
    if run.info().get("status") != "finished" or resolved["steps"] > (steps := run.recipe().get("steps", 0)):
        return False
    differences = recipe_changes(run, resolved)
    if any(change.key == "learner.lora.export" for change in differences):
        return False
    was_stopped = run.last_step() < steps
    if was_stopped and any(change.key.startswith("callbacks.") for change in differences):
        return False
    show_result(run, display)
    if differences:
        display.warn("It was trained with another recipe:\n" + "\n".join(f"  {change}" for change in differences))
    ended, more = f"This run has already finished its {steps} steps.", f"To train further, add steps={2 * steps}. "
    if was_stopped:
        ended = f"A callback ended this run at step {run.last_step()} of {steps}."
        more = "To train further, change its options or remove it. "
    display.say(f"{ended} {more * run.model.is_dir()}To start afresh, add run_dir=PATH or delete its folder.")
    return True


def has_earlier_tokens(prepared: Prepared, run: RunFolder) -> bool:
    """Rows are known by their tokens, so a run that chose them by earlier rules would seem to have new data."""
    info = run.info()
    if not (prepared.examples and info.get("data")) or info.get("rendering") == RENDERING:
        return False
    differences = recipe_changes(run, resolve(prepared.recipe))
    return not any(change.key.split(".")[0] in _DECIDE_TOKENS for change in differences)


def adopt_earlier_tokens(prepared: Prepared, run: RunFolder, display: Display) -> None:
    if not has_earlier_tokens(prepared, run):
        return
    info = run.info()
    current: dict[str, Any] = {"data": prepared.fingerprints()}
    if "held_out" in info:
        current["held_out"] = prepared.held_out_fingerprint()
    if current["data"] != info["data"]:
        display.warn(
            f"An earlier release made other tokens of the rows of {run.address()}, or they have been edited since. "
            "What it trained is kept. To train it all on today's tokens, delete that folder."
        )
        run.update_info(**current)
    run.update_info(rendering=RENDERING)


def changed_data(prepared: Prepared, run: RunFolder) -> list[str]:
    """A line for each set of training data that is not the one that the run was drawing from."""
    current = prepared.fingerprints()
    return [
        f"{key}: its training data is no longer the same"
        for key, fingerprint in run.info().get("data", {}).items()
        if current.get(key) != fingerprint
    ]


def starting_point(prepared: Prepared, run: RunFolder, resolved: dict[str, Any], display: Display) -> Checkpoint | None:
    checkpoint = run.checkpoints.latest(display.warn)
    if checkpoint is None and run.model.exists():
        raise UserError(
            f"{run.address()} has a trained model but no checkpoint, so training would start again and replace it.\n"
            f"To go on from that model, start a new run with model={run.address(run.model)} run_dir=PATH."
        )
    if checkpoint is None and not run.promoted.all():
        return None
    differences, step = recipe_changes(run, resolved), checkpoint.step if checkpoint else 0
    _refuse_changes(prepared, run, step, differences, changed_data(prepared, run))
    display.say(f"Resuming from step {step}" + "".join(f"\n  changed {change}" for change in differences))
    return checkpoint


def require_same_shape(prepared: Prepared, run: RunFolder) -> None:
    """Refuses the changes to a recipe that `starting_point` would, without reading the checkpoint."""
    if saved := run.checkpoints.all():
        _refuse_changes(prepared, run, saved[0].step, recipe_changes(run, resolve(prepared.recipe)), [])


def _refuse_changes(prepared: Prepared, run: RunFolder, step: int, differences: list[Change], data: list[str]) -> None:
    refused = [str(change) for change in differences if change.corrupts] + data
    if prepared.recipe.steps < step:
        refused.append(f"steps: {prepared.recipe.steps} is before the checkpoint")
    if refused:
        raise UserError(
            f"{run.address()} cannot resume from step {step} with these changes:\n  "
            + "\n  ".join(refused)
            + "\nUndo them, or start a new run with run_dir=PATH."
        )
