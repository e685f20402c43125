"""Everything that can be checked before weights load. `rl check` is this and no more."""

import asyncio
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rl.config.schema import Recipe
from rl.core.api import Env
from rl.core.errors import UserError, describe
from rl.core.model import ModelFiles
from rl.core.types import Episode, Task
from rl.data.tasks import TaskSet
from rl.grading.panel import Panel
from rl.grading.verdict import Fault
from rl.rollout.rendering import Renderer

_DEFAULT_MAX_SEQ_LEN = 4096
_MAX_COLUMN_SETS = 32


@dataclass
class Prepared:
    recipe: Recipe
    model: ModelFiles
    max_seq_len: int
    train: dict[str, TaskSet] = field(default_factory=dict)
    held_out: dict[str, list[Task]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def prepare(recipe: Recipe, log: Path | None = None) -> Prepared:
    model = ModelFiles.find(recipe.model)
    prepared = Prepared(recipe, model, _max_seq_len(recipe, model))
    renderer = Renderer(model, recipe.rollout.chat_template_kwargs)
    samples = {name: _read_env(prepared, name, renderer) for name in recipe.envs}
    if not prepared.train:
        raise UserError(
            "envs: there is nothing to train on.\nGive at least one environment training tasks and a weight above 0."
        )
    asyncio.run(_try_graders(prepared, samples, log))
    return prepared


def _max_seq_len(recipe: Recipe, model: ModelFiles) -> int:
    config = model.config()
    if getattr(config, "quantization_config", None):
        raise UserError(f"model: {model.name} is quantised, and cannot be trained.\nUse its unquantised version.")
    if config.is_encoder_decoder or config.get_text_config() is not config:
        raise UserError(
            f"model: {model.name} is a {config.model_type} model, but only text decoders can be trained.\n"
            "Use a text-only causal language model."
        )
    limit = getattr(config, "max_position_embeddings", None) or 1 << 30
    rollout = recipe.rollout
    reply = max(rollout.max_new_tokens, recipe.eval.max_new_tokens or 0)
    length = rollout.max_seq_len or min(limit, max(_DEFAULT_MAX_SEQ_LEN, reply + _DEFAULT_MAX_SEQ_LEN // 2))
    if length > limit:
        raise UserError(f"rollout.max_seq_len is {length}, but the model has {limit} positions.\nLower it.")
    if reply >= length:
        raise UserError(
            f"max_new_tokens is {reply}, which leaves no room for a prompt in sequences of {length} tokens.\n"
            "Lower it, or raise rollout.max_seq_len as far as the model allows."
        )
    return length


def _read_env(prepared: Prepared, name: str, renderer: Renderer) -> list[Task]:
    """Reads both splits. Returns a task for each set of columns among them."""
    recipe, config = prepared.recipe, prepared.recipe.envs[name]
    env = config.plugin.build()
    if not isinstance(env, Env):
        raise UserError(f"envs.{name}.use: {config.use} is not an environment.\nSubclass rl.Env.")
    samples: dict[frozenset[str], Task] = {}
    splits = {"eval": TaskSet(), "train": TaskSet()}
    for split, tasks in splits.items():
        reply = (split == "eval" and recipe.eval.max_new_tokens) or recipe.rollout.max_new_tokens
        lengths = _LengthCheck(renderer, prepared.max_seq_len - reply)
        for task in _tasks(env, name, split, config.max_tasks):
            if lengths.fits(task):
                tasks.add(task)
                if len(samples) < _MAX_COLUMN_SETS:
                    samples.setdefault(frozenset(k for k, v in task.data.items() if v is not None), task)
        if lengths.count:
            problem = f"envs.{name}: {lengths.report(split)} beside {reply} new tokens"
            if recipe.rollout.long_prompts == "error":
                raise UserError(
                    f"{problem}.\nRaise rollout.max_seq_len (now {prepared.max_seq_len}), "
                    "or leave them out with rollout.long_prompts=drop."
                )
            prepared.warnings.append(f"{problem}. They are left out.")
        if len(tasks) + tasks.removed.total() + lengths.count == config.max_tasks:
            prepared.warnings.append(
                f"envs.{name}: only the first {config.max_tasks:,} {split} tasks are used (max_tasks)."
            )
    if not splits["train"] and not splits["eval"]:
        raise UserError(f"envs.{name} has no tasks.\nCheck its data, or remove it from the recipe.")
    if splits["train"] and config.weight:
        prepared.train[name] = splits["train"]
    if held_out := splits["eval"].sample(recipe.eval.tasks):
        prepared.held_out[name] = held_out
    removed = [f"{n:,} {why} from {split}" for split, tasks in splits.items() for why, n in tasks.removed.items()]
    prepared.notes.append(
        f"{name}: {len(splits['train']):,} training tasks, {len(held_out):,} of {len(splits['eval']):,} held-out tasks"
        + (f"; removed {', '.join(removed)}" if removed else "")
    )
    return list(samples.values())


def _tasks(env: Env, name: str, split: str, limit: int) -> Iterator[Task]:
    try:
        for task in itertools.islice(env.tasks(split) or (), limit):
            if not isinstance(task, Task):
                raise UserError(f"envs.{name}: tasks() gave a {type(task).__name__}.\nIt must give rl.Task objects.")
            yield task
    except UserError as error:
        raise UserError(str(error).replace("envs.*.", f"envs.{name}.")) from error
    except Exception as error:
        raise UserError(f"envs.{name}: tasks({split!r}) failed: {describe(error)}\nCorrect that code.") from error


class _LengthCheck:
    """Counts prompts over the limit. A token is at least a byte, so short ones need no tokenizing."""

    def __init__(self, renderer: Renderer, limit: int) -> None:
        self._renderer = renderer
        self._limit = limit
        self._overhead: dict[tuple[str, ...], int] = {}
        self._examples: list[str] = []
        self.count = 0

    def fits(self, task: Task) -> bool:
        if not task.messages:  # The environment writes its own.
            return True
        try:
            roles = tuple(message["role"] for message in task.messages)
            size = len(json.dumps(task.messages))
            if roles in self._overhead and size + self._overhead[roles] <= self._limit:
                return True
            text = self._renderer.text(task.messages)
        except Exception as error:
            raise UserError(
                f"{task.place}: the model's chat template cannot render these messages: {describe(error)}\n"
                'Give a list of messages such as {"role": "user", "content": "text"}.'
            ) from error
        self._overhead.setdefault(roles, max(0, len(text.encode()) - size) + 256)
        length = len(self._renderer.encode(text).ids)
        if length > self._limit:
            self.count += 1
            self._examples += [f"{task.place}: {length:,} tokens"] * (len(self._examples) < 5)
        return length <= self._limit

    def report(self, split: str) -> str:
        more = "; ..." if self.count > len(self._examples) else ""
        prompts = f"1 {split} prompt is" if self.count == 1 else f"{self.count:,} {split} prompts are"
        return f"{prompts} longer ({'; '.join(self._examples)}{more}) than the {self._limit:,} tokens that fit"


async def _try_graders(prepared: Prepared, samples: dict[str, list[Task]], log: Path | None) -> None:
    """Calls each grader once for each set of columns, to find a column that it needs and a row lacks."""
    graders = {name: env.graders for name, env in prepared.recipe.envs.items()}
    panel = Panel(graders, 1, log or Path("/dev/null"))
    try:
        for env, tasks in samples.items():
            for name, task in itertools.product(graders[env], tasks):
                verdict = await panel.call((env, name), [Episode.from_text(task, str(task.data.get("answer", "0")))])
                if isinstance(verdict, Fault) and verdict.kind == "input":
                    raise UserError(
                        f"{task.place}: the grader {name} cannot grade this task: {verdict.error}.\n"
                        f"Change envs.{env}.graders.{name}, or correct the row."
                    )
                if isinstance(verdict, Fault) and task is tasks[0]:
                    prepared.warnings.append(f"envs.{env}.graders.{name} failed on a made-up reply: {verdict.error}")
    finally:
        panel.close()
