"""Whether what a stage's folder holds is still what the pipeline asks for."""

from fnmatch import fnmatchcase
from typing import Any

from rl.core.buckets import is_url
from rl.runs.changes import Change
from rl.runs.folder import RunFolder
from rl.workflows.resuming import recipe_changes

# These decide how a stage is run or watched, and not what it makes. A `*` stands for any name.
_PLACED = ("cpus", "threads", "resources", "tensor_parallel")
_OPERATIONAL = (
    *("runtime", "strict", "device", "share_gpu", "job", "metrics", "supervision", "guard", "grading", "serve", "tune"),
    *("checkpoint.every", "checkpoint.keep", "episodes.token_metrics", "stages.*.gate", "envs.*.replayable"),
    *(f"rollout.{key}" for key in (*_PLACED, "backend", "engines", "env_workers", "transport", "deltas", "vllm")),
    *(f"learner.{key}" for key in (*_PLACED, "ranks", "zero_stage", "offload", "deepspeed", "compile", "timeout_s")),
    *("learner.sequence_parallel", "learner.expert_parallel"),
    *("learner.micro_batch_tokens", "learner.activation_checkpointing"),
    *(f"frozen.*.{key}" for key in (*_PLACED, "vllm", "api_key", "concurrency", "requests_per_minute", "retries")),
    "frozen.*.request_timeout_s",
)


def is_operational(key: str) -> bool:
    return any(fnmatchcase(f"{key}.", f"{pattern}.*") for pattern in _OPERATIONAL)


def follow_move(run: RunFolder) -> None:
    """A pipeline's folder may have been moved, and with it the models and data that its stages name."""
    stored = run.recipe()
    if not stored:
        return
    # A run in a bucket names its data by the working copy, which each machine keeps in a place of its own.
    places = (stored["run_dir"], run.info().get("working_copy", stored["run_dir"]))
    if places == (str(run.address()), str(run.path)):
        return
    prefixes = [_without_options(place).rpartition("/")[0] + "/" for place in places]

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [moved(item) for item in value]
        for prefix in prefixes:
            if isinstance(value, str) and value.startswith(prefix):
                path = run.path.parent / _without_options(value).removeprefix(prefix)
                return str(path if path.parent.name == "data" and path.suffix else run.address(path))
        return value

    run.write_recipe(moved(stored))
    if "working_copy" in run.info():
        run.update_info(working_copy=str(run.path))


def _without_options(place: str) -> str:
    return place.partition("?")[0] if is_url(place) else place


def _follows_a_shipped_recipe(change: Change, run: RunFolder) -> bool:
    """A shipped recipe has gone from grpo to async_grpo. A pipeline that extends it must not repeat its stages."""
    is_older = "staleness_ceiling" not in run.recipe().get("rollout", {})  # That key came with the change.
    moves = ("algorithm.use", "grpo", "async_grpo"), ("algorithm.loss.use", "clipped", "probability_masked")
    return is_older and change in moves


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
    for change in recipe_changes(run, resolved):
        has_only_watched = change.key.startswith("callbacks.") and info.get("stopped_at") is None
        if has_only_watched or _follows_a_shipped_recipe(change, run):
            continue
        goes_on = change.key == "steps" and change.new > change.old
        if change.corrupts or (is_settled and not goes_on and not is_operational(change.key)):
            return f"of the change {change}"
    return None
