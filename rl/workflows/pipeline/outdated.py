"""Whether what a stage's folder holds is still what the pipeline asks for."""

import json
from pathlib import Path
from typing import Any

from rl.config.recipe import Recipe
from rl.runs.changes import changes, with_defaults
from rl.runs.folder import RunFolder

# These decide how a stage is run or watched, and not what it makes.
_SECTIONS = ("job", "metrics", "supervision", "grading", "serve", "tune")
_KEYS = (
    "cpus",
    "threads",
    "resources",
    "engines",
    "env_workers",
    "ranks",
    "zero_stage",
    "tensor_parallel",
    "timeout_s",
    "micro_batch_tokens",
    "activation_checkpointing",
    "offload",
)
_OTHERS = ("checkpoint.every", "checkpoint.keep", "share_gpu")


def _is_operational(key: str) -> bool:
    parts = key.split(".")
    at = {"rollout": 1, "learner": 1, "frozen": 2}.get(parts[0], len(parts))
    in_role = at < len(parts) and parts[at] in _KEYS
    return in_role or parts[0] in _SECTIONS or key in _OTHERS or (parts[0], *parts[2:3]) == ("stages", "gate")


def follow_move(run: RunFolder) -> None:
    """A pipeline's folder may have been moved, and with it the models and data that its stages name."""
    if (stored := run.recipe()) and stored["run_dir"] != str(run.path):
        old, new = (json.dumps(f"{Path(path).parent}/")[1:-1] for path in (stored["run_dir"], run.path))
        run.write_recipe(json.loads(json.dumps(stored).replace(old, new)))


def why_outdated(
    run: RunFolder, resolved: dict[str, Any], data: dict[str, str], upstream: str | None, held_out: str | None = None
) -> str | None:
    """None if the stage may be kept, or go on from where it is."""
    if not (info := run.info()) or not run.recipe():
        return None
    if info.get("upstream") != upstream:
        return "an earlier stage has changed"
    if info.get("data", {}) != data:
        return "its data has changed"
    is_settled = info.get("status") == "finished"
    if is_settled and info.get("held_out") != held_out:
        return "its held-out data has changed"
    for change in changes(with_defaults(run.recipe(), Recipe), resolved):
        goes_on = change.key == "steps" and change.new > change.old
        if change.corrupts or (is_settled and not goes_on and not _is_operational(change.key)):
            return f"of the change {change}"
    return None
