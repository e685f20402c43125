"""Reading every environment's tasks, without duplicates and without what evaluation asks."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rl.config.env import EnvConfig
from rl.core.api import Env, asks_once
from rl.core.errors import UserError, describe
from rl.core.types import Task
from rl.data.columns import column_name
from rl.data.duplicates import remove_duplicates, remove_overlap, report_removed
from rl.data.progress import with_progress
from rl.data.reading import Reading
from rl.data.row_env import RowEnv
from rl.data.tasks import TaskSet
from rl.methods.common.gradable import gradable
from rl.methods.common.lengths import LengthCheck
from rl.models.rendering import Renderer
from rl.trainer.prepared import Prepared

_MAX_COLUMN_SETS = 32
_ADDED_TOOLS = ("tools", "mcp", "subagent")


@dataclass
class Splits:
    """One environment's tasks."""

    train: TaskSet
    held_out: TaskSet
    samples: list[Task]
    """A task for each set of columns among them."""
    reports: list[str]
    """Which columns became what."""
    replayable: bool


def read_envs(prepared: Prepared, renderer: Renderer) -> dict[str, Splits]:
    recipe = prepared.recipe
    envs = {name: _read_env(prepared, name, renderer) for name in recipe.envs}
    held_out = {name: env.held_out for name, env in envs.items()}
    for name, env in envs.items():
        config = recipe.envs[name]
        if env.train and not config.weight.is_zero:
            prepared.warnings += [f"envs.{name}: {kept}" for kept in remove_overlap(env.train, held_out, config.dedupe)]
            prepared.train[name] = env.train
            if env.replayable:
                prepared.replayable.add(name)
        if sample := env.held_out.sample(recipe.eval.tasks):
            prepared.held_out[name] = sample
        training = "" if recipe.serves else f"{len(env.train):,} training tasks, "
        prepared.notes.append(
            f"{name}: {training}{len(sample):,} of {len(env.held_out):,} held-out tasks"
            + report_removed(env.train, env.held_out)
        )
        prepared.notes += env.reports
    return envs


def held_out_tasks(name: str, config: EnvConfig, count: int) -> list[Task]:
    """The tasks that a run would evaluate on, where there is no model to check their lengths against."""
    tasks = TaskSet(keep_repeats=config.dedupe == "none")
    env = _build(name, config)
    for task in _tasks(env, name, "eval", config, _reading(env, name)):
        tasks.add(task)
    remove_duplicates(tasks, config.dedupe)
    return tasks.sample(count)


def _build(name: str, config: EnvConfig) -> Env:
    env = config.plugin.build()
    if not isinstance(env, Env):
        raise UserError(f"envs.{name}.use: {config.use} is not an environment.\nSubclass rl.Env.")
    return env


def _read_env(prepared: Prepared, name: str, renderer: Renderer) -> Splits:
    recipe, config = prepared.recipe, prepared.recipe.envs[name]
    env = _build(name, config)
    if (getattr(env, "summarise_at", None) or 0) >= prepared.max_seq_len:
        raise UserError(f"envs.{name}.summarise_at is never reached in {prepared.max_seq_len} tokens.\nLower it.")
    samples: dict[frozenset[str], Task] = {}
    splits = {split: TaskSet(keep_repeats=config.dedupe == "none") for split in ("eval", "train")}
    reports: dict[str, None] = {}
    reading = None
    for split, tasks in splits.items():
        if split == "train" and recipe.serves:
            continue
        reply = (split == "eval" and recipe.eval.max_new_tokens) or recipe.rollout.max_new_tokens
        lengths, reading = LengthCheck(renderer, prepared.max_seq_len - reply), _reading(env, name)
        for task in _tasks(env, name, split, config, reading):
            if _fits(task, lengths, reading):
                tasks.add(task)
                if len(samples) < _MAX_COLUMN_SETS:
                    samples.setdefault(frozenset(k for k, v in task.data.items() if v is not None), task)
        if reading and reading.rows:
            reading.require_few_skipped()
            reports[f"Columns of {name}: {reading.columns_report(_graded_columns(config))}"] = None
            prepared.warnings += [warning for warning in reading.warnings() if warning not in prepared.warnings]
        if lengths.count:
            prepared.settle_long(f"envs.{name}: {lengths.report(split, 'prompt')} beside {reply} new tokens")
        if len(tasks) + tasks.removed.total() + lengths.count == config.max_tasks:
            prepared.warnings.append(
                f"envs.{name}: only the first {config.max_tasks:,} {split} tasks are used (max_tasks)."
            )
        remove_duplicates(tasks, config.dedupe)
    if isinstance(env, RowEnv) and env.eval_share and not splits["eval"]:
        prepared.warnings.append(f"envs.{name}.eval_share holds out no task. Raise it.")
    if reading and "the options" in reading.used.values() and _compares_text(config):
        prepared.warnings.append(
            f"envs.{name}: its prompts list lettered options, but no grader is `choice`. "
            f"Use that, or leave the options out with envs.{name}.columns.choices=false."
        )
    if not (splits["train"] or splits["eval"] or recipe.serves):
        raise UserError(f"envs.{name} has no tasks.\nCheck its data, or remove it from the recipe.")
    return Splits(splits["train"], splits["eval"], list(samples.values()), list(reports), _is_replayable(env, config))


def _is_replayable(env: Env, config: EnvConfig) -> bool:
    if asks_once(env):  # The episode ends with its only call.
        return False
    if config.replayable is not None:
        return config.replayable
    # A class cannot vouch for tools that a recipe adds, and a sub-agent would answer differently the second time.
    has_added_tools = any(config.plugin.options.get(option) for option in _ADDED_TOOLS)
    return env.replayable is True and not has_added_tools


def _reading(env: Env, name: str) -> Reading | None:
    """None where the environment lists its tasks in a way of its own."""
    return env.reading(f"envs.{name}") if isinstance(env, RowEnv) and type(env).tasks is RowEnv.tasks else None


def _fits(task: Task, lengths: LengthCheck, reading: Reading | None) -> bool:
    try:
        return lengths.fits(task)
    except UserError as error:
        if not reading:
            raise
        reading.skip(task.place, error)
        return False


def _compares_text(config: EnvConfig) -> bool:
    uses = {grader.use for grader in config.graders.values()}
    return "choice" not in uses and not uses.isdisjoint(("exact", "f1", "math"))


def _graded_columns(config: EnvConfig) -> frozenset[str]:
    named = (grader.plugin.options.get("column") for grader in config.graders.values())
    return frozenset(map(column_name, filter(None, named)))


def _tasks(env: Env, name: str, split: str, config: EnvConfig, reading: Reading | None) -> Iterator[Task]:
    try:
        if reading and isinstance(env, RowEnv):
            tasks: Iterable[Task] = env.read(split, reading)
            tasks = gradable(tasks, name, config, reading) if env.skip_unusable else tasks
        else:
            tasks = env.tasks(split) or ()
        for task in with_progress(itertools.islice(tasks, config.max_tasks), f"Reading {name}", f"{split} tasks"):
            if not isinstance(task, Task):
                raise UserError(f"envs.{name}: tasks() gave a {type(task).__name__}.\nIt must give rl.Task objects.")
            yield task
    except UserError as error:
        raise UserError(str(error).replace("envs.*.", f"envs.{name}.")) from error
    except Exception as error:
        raise UserError(f"envs.{name}: tasks({split!r}) failed: {describe(error)}\nCorrect that code.") from error
