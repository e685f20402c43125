"""`rl.sweep` and `rl sweep`: a run for each combination of values and seeds, and one table of their scores."""

import numbers
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rl.config.load import Override, RecipeSource, read_interpolated
from rl.config.paths import run_location
from rl.config.recipe import Recipe
from rl.core.buckets import inside, is_url, require_writable
from rl.core.environment import called_from
from rl.core.errors import RunError, UserError, describe
from rl.core.heap import free_unused
from rl.core.secrets import scrub
from rl.runs.folder import SWEEP, RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.opening import existing_run, is_run, open_run, working_folder
from rl.trainer.prepared import Prepared
from rl.workflows.checking import own_cluster, prepare_all, prepare_gated
from rl.workflows.inputs import keep_inputs, lacks_inputs
from rl.workflows.loading import load_training
from rl.workflows.pipeline.linking import Pipeline
from rl.workflows.pipeline.outdated import is_operational
from rl.workflows.planning import place_stage
from rl.workflows.resuming import changed_data, plugin_digests, recipe_changes, resolve
from rl.workflows.stage import Connect, Interrupted, one_cluster, take_from_other_runs
from rl.workflows.sweep_grid import Setting, Value, Vary, read_axes, settings_of
from rl.workflows.sweep_table import TABLE, Row, final_scores, save_table, show_table, summary
from rl.workflows.training import stages_of, train_loaded, writing

_MOST_RUNS = 10_000


@dataclass
class _Trial:
    """One run of the sweep: a setting under one seed."""

    setting: Setting
    seed: int
    loaded: Recipe | Pipeline
    status: str = "waiting"
    error: str | None = None
    scores: dict[str, Row] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.setting.folder(self.seed)

    def __str__(self) -> str:
        return f"{self.setting} seed={self.seed}".lstrip()

    def finish(self) -> None:
        self.status, self.scores = "finished", final_scores(open_run(self.loaded.run_dir))

    def to_json(self) -> Row:
        place = {"name": self.name, "path": str(self.loaded.run_dir), "seed": self.seed}
        return place | {"status": self.status, "error": self.error, "scores": self.scores}


def sweep(
    recipe: RecipeSource, *overrides: Override, vary: Vary = (), seeds: int | Iterable[int] | None = None
) -> list[dict[str, Any]]:
    """Trains every combination of values under each seed, as `rl sweep` does. The same call resumes it.

    `vary` maps keys to their values, as in `{"learner.lr": [1e-5, 2e-5]}`. `seeds` is a list, or how many to count up
    from the recipe's own. The runs go into the recipe's `run_dir`, one after another.

    Returns a dict for each combination, with its `setting`, its `scores` over the seeds, and its `runs`. A run that
    fails has the `status` "failed" and an `error` there, and the others go on. Raises `UserError` before any training
    if a combination is wrong, and `KeyboardInterrupt` once Ctrl-C has stopped it and it is saved.
    """
    with called_from("python"):
        display = Display()
        folder, trials = _plan(recipe, overrides, read_axes(vary), seeds)
        display.say(f"Sweep folder: {folder}")
        with one_cluster(display) as cluster_for:
            display.phase(f"Checking {len(trials)} run{'s' * (len(trials) > 1)}")
            for trial in trials:
                with _naming(trial.setting):
                    _check(trial, display, cluster_for)
            with _only_sweep(folder):
                save_table(_rows(trials), folder)
                _take_from_other_runs(trials, display)
                try:
                    _train_all(trials, folder, display, cluster_for)
                finally:  # What was finished before Ctrl-C is still shown.
                    show_table(_rows(trials), display)
                    display.say(f"Table: {inside(folder, TABLE)}", "green")
        return _rows(trials)


def _plan(
    recipe: RecipeSource, overrides: Sequence[Override], axes: dict[str, list[Value]], seeds: int | Iterable[int] | None
) -> tuple[Path | str, list[_Trial]]:
    values = read_interpolated(recipe, overrides, "-sweep").values
    folder = run_location(str(values["run_dir"]))
    if is_run(str(folder)):
        raise UserError(f"run_dir: {folder} is a run, and a sweep needs a folder of its own.\nAdd run_dir=PATH.")
    if is_url(folder):
        require_writable(str(folder))
    chosen = _seeds(seeds, axes.pop("seed", None), values.get("seed", 0))
    settings = settings_of(axes)
    if len(settings) * len(chosen) > _MOST_RUNS:
        raise UserError(f"This sweep has {len(settings) * len(chosen):,} runs.\nVary fewer values, or use fewer seeds.")

    shared: dict[str, Any] = {}
    if not (isinstance(values.get("metrics"), dict) and values["metrics"].get("targets")):
        shared["metrics.targets"] = str(working_folder(folder).parent / ".targets")  # Where a run's would be.
    trials = []
    for seed in chosen:  # Seed by seed, so that a sweep that is stopped early has tried every setting.
        for setting in settings:
            own = {"seed": seed, "run_dir": str(inside(folder, setting.folder(seed)))}
            with _naming(setting):
                trials.append(_Trial(setting, seed, load_training(recipe, [shared, *setting.over(overrides), own])))
    return folder, trials


def _seeds(seeds: int | Iterable[int] | None, varied: list[Value] | None, first: Any) -> list[int]:
    if varied and seeds is not None:
        raise UserError("--seeds and --vary seed both choose the seeds.\nUse one of them.")
    if varied:
        texts = [value.text for value in varied]
    elif seeds is None or isinstance(seeds, numbers.Integral):
        count = 1 if seeds is None else int(seeds)
        if not 0 < count <= _MOST_RUNS:
            raise UserError(f"--seeds is {count}.\nGive the number of runs of each setting, such as 3.")
        texts = [str(int(first) + n) for n in range(count)] if str(first).isdecimal() else [str(first)]
    else:
        texts = [str(seed) for seed in seeds] if isinstance(seeds, Iterable) else [str(seeds)]
    if not texts or not all(text.isdecimal() for text in texts) or len(set(map(int, texts))) < len(texts):
        raise UserError(f"The seeds are [{', '.join(texts)}].\nGive different whole numbers of 0 or more.")
    return [int(text) for text in texts]


@contextmanager
def _naming(setting: Setting) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"With {setting}:\n{error}" if setting.values else str(error)) from error


def _check(trial: _Trial, display: Display, cluster_for: Connect) -> None:
    """Also finds out whether the run has finished."""
    for prepared in prepare_all(trial.loaded):
        recipe = prepared.recipe
        placement = place_stage(prepared, own_cluster(recipe.is_local, cluster_for), display)
        if recipe.is_local and placement.backend == "vllm" and placement.of("engine"):
            raise UserError(
                "runtime: vLLM starts only once in a process, so it cannot serve several local runs.\n"
                "Use runtime=ray, or rollout.backend=transformers."
            )
        if isinstance(trial.loaded, Recipe):  # A pipeline repeats its own outdated stages.
            _compare_with_folder(trial, prepared, display)


def _compare_with_folder(trial: _Trial, prepared: Prepared, display: Display) -> None:
    """The table must not mix runs of two recipes, so a sweep refuses changes that `rl train` would let pass."""
    run = existing_run(trial.loaded.run_dir)
    if not run or not _has_trained(run):
        return
    changes = recipe_changes(run, resolve(prepared.recipe))
    is_longer = prepared.recipe.steps > run.recipe()["steps"]
    allowed = ["steps"] if is_longer else []
    refused = [str(change) for change in changes if not is_operational(change.key) and change.key not in allowed]
    refused += changed_data(prepared, run)
    if refused:
        raise UserError(
            f"{run.address()} began under another recipe:\n  "
            + "\n  ".join(refused)
            + "\nUndo that, delete that run's folder, or begin another sweep with run_dir=PATH."
        )
    # Only a warning, since a file that has gained another plugin still holds the same one.
    stored = run.info().get("plugins", {})
    if edited := [key for key, digest in plugin_digests(prepared.recipe).items() if stored.get(key, digest) != digest]:
        display.warn(
            f"The file of {' and '.join(edited)} has been edited since {trial} trained. "
            f"If that changes what it learns, delete {run.address()}, or the table will mix the two."
        )
    if run.info().get("status") == "finished" and not is_longer and not prepared.recipe.stage.gate:
        trial.finish()


def _has_trained(run: RunFolder) -> bool:
    """A branch's first checkpoint is its source's work."""
    began_at = (run.info().get("branch") or {}).get("step", 0)
    return run.model.exists() or any(checkpoint.step > began_at for checkpoint in run.checkpoints.all())


@contextmanager
def _only_sweep(folder: Path | str) -> Iterator[None]:
    local = working_folder(folder)
    lock = FileLock(local / f".{SWEEP}.lock", blocking=False)
    try:
        local.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise UserError(
            f"run_dir: another sweep is writing {folder}.\nStop it, or choose another folder with run_dir=PATH."
        ) from error
    except OSError as error:
        raise UserError(
            f"run_dir: {local} cannot be written: {error.strerror}.\nChoose another, with run_dir=PATH."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _take_from_other_runs(trials: list[_Trial], display: Display) -> None:
    """For every run at once, since a source that is still training may prune its step before a later run begins."""
    seeded: dict[Setting | None, Path | str] = {}
    for trial in (trial for trial in trials if trial.status != "finished"):
        loaded, stages = trial.loaded, stages_of(trial.loaded)
        others = [seeded[key] for key in (None, trial.setting) if key in seeded]
        if any(stage.branch or lacks_inputs(stage) for stage in stages):
            with _naming(trial.setting), writing(loaded, display) as run:
                if isinstance(loaded, Recipe):
                    take_from_other_runs(loaded, prepare_gated(loaded, {}), run, display, others)
                else:
                    with run.locked():
                        for stage in stages:
                            keep_inputs(stage, run, display, others)
        # A step is converted once, and then copied from the run before, or from the same setting under another seed.
        seeded[None] = seeded[trial.setting] = loaded.run_dir


def _train_all(trials: list[_Trial], folder: Path | str, display: Display, cluster_for: Connect) -> None:
    was_signalled = False
    for number, trial in enumerate(trials, 1):
        heading = f"Run {number} of {len(trials)}: {trial}"
        if trial.status == "finished":
            display.say(f"{heading} has already finished.")
            continue
        if was_signalled:
            raise Interrupted(f"Stopped before run {number} of {len(trials)}. The same command goes on from there.")
        display.say(f"\n{heading}", "bold")
        display.begin_again()
        trial.status = "running"
        save_table(_rows(trials), folder)
        try:
            was_signalled = _train(trial, display, cluster_for)
        finally:
            save_table(_rows(trials), folder)
        free_unused()


def _train(trial: _Trial, display: Display, cluster_for: Connect) -> bool:
    """A failure is recorded in the trial. Returns whether a signal came too late to stop the run."""
    try:
        with writing(trial.loaded, display) as run:
            was_signalled = train_loaded(trial.loaded, run, display, cluster_for)
        trial.finish()
        return was_signalled
    except KeyboardInterrupt:
        trial.status = "stopped"
        raise
    except Exception as error:
        trial.status, trial.error = "failed", scrub(describe(error))
        is_explained = isinstance(error, UserError | RunError)
        display.warn(f"This run failed. {trial.error if is_explained else traceback.format_exc()}")
        return False


def _rows(trials: list[_Trial]) -> list[Row]:
    runs: dict[Setting, list[Row]] = {}
    for trial in trials:
        runs.setdefault(trial.setting, []).append(trial.to_json())
    return [summary({value.key: value.text for value in setting.values}, own) for setting, own in runs.items()]
