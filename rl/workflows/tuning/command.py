"""`rl tune-harness`: from a recipe to a folder that is up to date."""

import asyncio
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from rl.config.chat import ChatConfig
from rl.config.recipe import Recipe
from rl.config.serving import TuneConfig
from rl.core.debugging import run_plugins
from rl.core.errors import RunError, UserError, describe, nearest
from rl.core.types import Task
from rl.methods.common.preflight import preflight
from rl.rollout.frozen import declared
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.files import remove_folder
from rl.trainer.evaluation import EvalSpec
from rl.trainer.prepared import Prepared, fingerprint
from rl.workflows.inputs import keep_inputs, lacks_inputs, with_models
from rl.workflows.loading import load_tuning
from rl.workflows.logs import logging_to
from rl.workflows.resuming import recipe_changes, resolve
from rl.workflows.sampling import Grading, local_policies
from rl.workflows.stage import explaining_full_disk, show_data
from rl.workflows.tuning import result
from rl.workflows.tuning.bench import Bench
from rl.workflows.tuning.history import History
from rl.workflows.tuning.proposers import require_runnable
from rl.workflows.tuning.sandboxed import REMEDY, is_sandboxed, with_default_sandbox
from rl.workflows.tuning.search import search, spent
from rl.workflows.tuning.source import Source, Unusable, identity, read_source

# After a change to one of these, candidates' scores could not be compared.
_FIXED = (
    *("model", "seed", "envs", "eval.samples", "eval.temperature", "eval.top_p", "eval.top_k", "eval.max_new_tokens"),
    *(f"rollout.{key}" for key in ("max_new_tokens", "max_seq_len", "temperature", "stop", *ChatConfig.model_fields)),
)


def tune(name: str, overrides: Sequence[str], display: Display) -> None:
    whole = load_tuning(name, overrides)
    env, run = _harness(whole), RunFolder(Path(whole.run_dir))
    start = _starting_source(whole, env)
    run.require_command("tune-harness")
    history = History(run.path / "history")
    _check_proposer(_search_config(whole, env), history, display)
    display.say(f"Run folder: {run.path}")
    whole = _with_own_models(whole, run, display)
    recipe = whole.replace(envs={env: whole.envs[env]})
    with display.live(not recipe.is_local), declared(recipe.frozen):
        prepared = preflight(recipe).prepared
        if env not in prepared.train or env not in prepared.held_out:
            raise UserError(
                f"envs.{env}: a search needs training tasks, and held-out ones.\nGive it `train` and `eval`."
            )
        show_data(prepared, display)
        tasks = prepared.train[env].sample(recipe.tune.tasks)
        with explaining_full_disk(run), run.locked(), logging_to(run.logs / "driver.log"):
            _resume(run, history, prepared, start, tasks, display)
            if not spent(recipe.tune, history) or result.unmeasured(run, history):
                _work(run, history, prepared, tasks, display)
            outcome = result.write_result(run, history, env)
            best = result.write_recipe(run, name, overrides, whole, env, history.front()[0])
            run.finish()
    result.show_result(outcome, display)
    display.say(f"The search ended at {spent(recipe.tune, history)}. Raise that to go on.")
    display.say(f"The winner is in {history.front()[0].path / 'source'}\nTo train with it: rl train {best}", "green")


def _with_own_models(recipe: Recipe, run: RunFolder, display: Display) -> Recipe:
    if lacks_inputs(recipe):
        with_models(recipe)  # It refuses a step that is not kept, before the folder exists.
        with explaining_full_disk(run), run.locked():
            keep_inputs(recipe, run, display)
    return with_models(recipe)


def _harness(recipe: Recipe) -> str:
    """The name of the environment to tune."""
    config = recipe.tune
    if not config.proposer:
        raise UserError("tune.proposer is missing.\nAdd one, such as {command: python propose.py}. See docs/tuning.md.")
    if config.proposer.model and config.proposer.model not in recipe.frozen:
        hint = (
            nearest(str(config.proposer.model), recipe.frozen) if recipe.frozen else "Declare it there, with its url."
        )
        raise UserError(f"tune.proposer.model: `frozen` has no model named {config.proposer.model}. {hint}")
    names = [name for name, env in recipe.envs.items() if env.use == "harness" and env.plugin.options.get("command")]
    if not names:
        raise UserError("envs: none has `use: harness` with a `command`, which is what can be sandboxed.\nAdd one.")
    if (name := config.env or (names[0] if len(names) == 1 else "")) not in names:
        raise UserError(f"tune.env must name the harness to tune. {nearest(name, names)}")
    if "unisolated" in str(recipe.envs[name].plugin.options.get("sandbox")).lower():
        raise UserError(
            f"envs.{name}.sandbox: without isolation, a candidate could read the answers.\nRemove this key."
        )
    return name


def _search_config(recipe: Recipe, env: str) -> TuneConfig:
    assert recipe.tune.proposer
    proposer = with_default_sandbox(recipe.tune.proposer, recipe.envs[env].plugin.options.get("sandbox"))
    return recipe.tune.replace(proposer=proposer)


def _check_proposer(config: TuneConfig, history: History, display: Display) -> None:
    assert config.proposer
    if not config.proposer.command or spent(config, history):  # A search that has ended needs no proposer.
        return
    require_runnable(config.proposer)
    if is_sandboxed(config.proposer):
        # An agent that cannot reach its model may only hang, so the remedy cannot wait for an error.
        display.say(f"The proposer runs in a sandbox. {REMEDY}")


def _starting_source(recipe: Recipe, env: str) -> Source:
    try:
        return read_source(map(Path, recipe.envs[env].plugin.options.get("files", ())))
    except (Unusable, OSError) as error:
        raise UserError(
            f"envs.{env}.files: {error}.\nList the harness's own files there. They are what is searched."
        ) from error


def _resume(
    run: RunFolder, history: History, prepared: Prepared, start: Source, tasks: list[Task], display: Display
) -> None:
    recipe, resolved, ((env, held_out),) = prepared.recipe, resolve(prepared.recipe), prepared.held_out.items()
    data = {
        "The starting harness": identity(start),
        "The search's tasks": fingerprint(tasks),
        "The held-out tasks": fingerprint(held_out),
    }
    if any(candidate.scores for candidate in history.all()):
        changes = recipe_changes(run, resolved)
        refused = [str(change) for change in changes if f"{change.key}.".startswith(tuple(f"{key}." for key in _FIXED))]
        if refused := refused + [f"{key} changed" for key, value in data.items() if run.info()["data"][key] != value]:
            raise UserError(
                f"{run.path} cannot resume, since its scores could no longer be compared:\n  "
                + "\n  ".join(refused)
                + "\nUndo that, or start a new search with run_dir=PATH."
            )
        display.say(f"Resuming after {len(history.all())} candidates" + "".join(f"\n  changed {c}" for c in changes))
    else:  # At most the starting harness is there, and it may have been corrected.
        remove_folder(history.path)
    run.update_info(command="tune-harness", status="running", error=None, data=data)
    run.write_recipe(resolved)
    limit = recipe.eval.max_new_tokens or recipe.rollout.max_new_tokens
    history.describe(recipe.envs[env].plugin.options["command"], limit, recipe.tune.show_answers)
    if not history.all():
        history.add(start, "The starting harness.\n")


def _work(run: RunFolder, history: History, prepared: Prepared, tasks: list[Task], display: Display) -> None:
    recipe, ((env, held_out),) = prepared.recipe, prepared.held_out.items()

    async def work(cleanup: ExitStack) -> None:
        if task := asyncio.current_task():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        policies = local_policies(prepared, display, cleanup)
        with closing(Grading(recipe.graders, recipe.grading, recipe.is_local, display)) as grading:
            bench = Bench(EvalSpec.of(recipe), recipe.tune.concurrency, env, policies, grading, history.all()[0])
            display.phase(f"Searching on {len(tasks)} tasks")
            await search(_search_config(recipe, env), history, bench, tasks, display)
            await result.measure_finalists(run, history, bench, held_out, display)

    try:
        with ExitStack() as cleanup:
            run_plugins(work(cleanup), recipe.is_local)
    except (asyncio.CancelledError, KeyboardInterrupt) as error:
        run.update_info(status="stopped")
        raise RunError("Stopped. The same command resumes.") from error
    except Exception as error:
        run.make_room()
        run.update_info(status="failed", error=describe(error))
        raise
