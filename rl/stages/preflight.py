"""Everything that can be checked before weights load. `rl check` is this and no more."""

import asyncio
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from rl.config.schema import Recipe
from rl.core.api import Env
from rl.core.errors import UserError, describe
from rl.core.model import ModelFiles
from rl.core.sequences import Sequence
from rl.core.types import Episode, Task
from rl.data.rows import read_rows
from rl.data.tasks import TaskSet
from rl.grading.panel import Panel
from rl.grading.verdict import Fault
from rl.learner.memory import Estimate, estimate
from rl.rollout.demonstrations import demonstration
from rl.rollout.lengths import LengthCheck
from rl.rollout.rendering import Renderer
from rl.weights.naming import skeleton

_DEFAULT_MAX_SEQ_LEN = 4096
_MAX_COLUMN_SETS = 32


@dataclass
class Demonstrations:
    name: str
    train: dict[str, Sequence]
    held_out: list[Sequence]


@dataclass
class Prepared:
    recipe: Recipe
    model: ModelFiles
    critic_model: ModelFiles | None
    max_seq_len: int
    demonstrations: Demonstrations | None = None
    train: dict[str, TaskSet] = field(default_factory=dict)
    held_out: dict[str, list[Task]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def memory(self, gpu_bytes: float | None) -> Estimate:
        critic = self.critic_model and self.critic_model.config()
        return estimate(self.recipe, self.model.config(), critic, self.max_seq_len, gpu_bytes)

    def fingerprints(self) -> dict[str, str]:
        """What identifies each set of training data, by its key in the recipe."""
        ids = {f"envs.{env}": tasks.ids for env, tasks in self.train.items()}
        if self.demonstrations:
            ids = {f"stages.{self.demonstrations.name}": list(self.demonstrations.train)}
        return {key: xxhash.xxh3_64_hexdigest("\0".join(names).encode()) for key, names in ids.items()}


def prepare(recipe: Recipe) -> Prepared:
    model = ModelFiles.find(recipe.model)
    max_seq_len = _max_seq_len(recipe, model)
    renderer = Renderer(model, recipe.rollout.chat_template_kwargs)
    critic = _critic_model(recipe, renderer)
    prepared = Prepared(recipe, model, critic, max_seq_len)
    if recipe.learner.lora:
        _require_adaptable(recipe, model)
    if recipe.sft:
        prepared.demonstrations = _read_demonstrations(prepared, renderer)
    samples = {name: _read_env(prepared, name, renderer) for name in recipe.envs}
    if not prepared.train and not recipe.sft:
        raise UserError(
            "envs: there is nothing to train on.\nGive at least one environment training tasks and a weight above 0."
        )
    asyncio.run(_try_graders(prepared, samples))
    return prepared


def _require_adaptable(recipe: Recipe, model: ModelFiles) -> None:
    skeleton(model.config(), recipe.learner.lora)  # It refuses unknown targets.
    if recipe.envs and recipe.rollout.backend != "transformers" and model.config().model_type == "gpt2":
        raise UserError("learner.lora: vLLM has no adapters for GPT-2.\nSet rollout.backend=transformers.")


def _critic_model(recipe: Recipe, renderer: Renderer) -> ModelFiles | None:
    if not (recipe.critic and recipe.critic.model):
        return None
    critic = ModelFiles.find(recipe.critic.model)
    if critic.tokenizer().get_vocab() != renderer.tokenizer.get_vocab():
        raise UserError(
            f"algorithm.critic.model: {critic.name} has another vocabulary than the policy, whose tokens it must "
            "read.\nUse a model of the same family."
        )
    return critic


def _read_demonstrations(prepared: Prepared, renderer: Renderer) -> Demonstrations:
    recipe, (name,) = prepared.recipe, prepared.recipe.stages
    stage = recipe.sft
    assert stage
    splits: dict[str, dict[str, Sequence]] = {"train": {}, "eval": {}}
    for split, source in (("train", stage.train), ("eval", stage.eval)):
        lengths = LengthCheck(renderer, prepared.max_seq_len)
        for place, row in read_rows(source) if source else ():
            sequence = demonstration(place, row, renderer, stage.chat_template)
            if lengths.within(place, max(len(path.ids) for path in sequence.paths)):
                splits[split][place] = sequence
        if lengths.count:
            _settle_long(prepared, f"stages.{name}: {lengths.report(split, 'row')}")
    if not (train := splits["train"]):
        raise UserError(f"stages.{name}.train: {stage.train} has no rows to train on.\nCheck the file.")
    if "steps" not in recipe.model_fields_set:
        recipe.steps = math.ceil(stage.epochs * len(train) / min(stage.batch_size, len(train)))
    held_out = list(splits["eval"].values())
    held_out = [held_out[index] for index in np.random.default_rng(0).permutation(len(held_out))[: recipe.eval.tasks]]
    targets = sum(map(len, train.values()))
    prepared.notes.append(f"{name}: {len(train):,} examples with {targets:,} targets, and {len(held_out):,} held out")
    return Demonstrations(name, train, held_out)


def _settle_long(prepared: Prepared, problem: str) -> None:
    if prepared.recipe.rollout.long_prompts == "error":
        raise UserError(
            f"{problem}.\nRaise rollout.max_seq_len (now {prepared.max_seq_len}), "
            "or leave them out with rollout.long_prompts=drop."
        )
    prepared.warnings.append(f"{problem}. They are left out.")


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
    if recipe.envs and reply >= length:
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
        lengths = LengthCheck(renderer, prepared.max_seq_len - reply)
        for task in _tasks(env, name, split, config.max_tasks):
            if lengths.fits(task):
                tasks.add(task)
                if len(samples) < _MAX_COLUMN_SETS:
                    samples.setdefault(frozenset(k for k, v in task.data.items() if v is not None), task)
        if lengths.count:
            _settle_long(prepared, f"envs.{name}: {lengths.report(split, 'prompt')} beside {reply} new tokens")
        if len(tasks) + tasks.removed.total() + lengths.count == config.max_tasks:
            prepared.warnings.append(
                f"envs.{name}: only the first {config.max_tasks:,} {split} tasks are used (max_tasks)."
            )
    if not splits["train"] and not splits["eval"]:
        raise UserError(f"envs.{name} has no tasks.\nCheck its data, or remove it from the recipe.")
    if splits["train"] and not config.weight.is_zero:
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


async def _try_graders(prepared: Prepared, samples: dict[str, list[Task]]) -> None:
    """Calls each grader once for each set of columns, to find a column that it needs and a row lacks."""
    graders = {name: env.graders for name, env in prepared.recipe.envs.items()}
    panel = Panel(graders, 1, Path("/dev/null"))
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
