"""Everything that can be checked before weights load. `rl check` is this and no more."""

import asyncio
import itertools
import math
import re
from pathlib import Path

import torch

from rl.algorithms.credit import advantages_of
from rl.algorithms.objective import PolicyObjective
from rl.config.recipe import Recipe
from rl.config.section import Schedule
from rl.config.stage import DistillConfig, SamplingStage
from rl.core.api import asks_once
from rl.core.errors import UserError
from rl.core.types import Episode, Task
from rl.methods.common.read_envs import read_envs
from rl.methods.common.read_examples import read_examples
from rl.models.files import ModelFiles, is_classifier
from rl.models.rendering import Renderer
from rl.rollout.grading.runner import GraderRunner
from rl.rollout.grading.verdict import Fault
from rl.runs.monitoring.sinks import require_installed
from rl.trainer.prepared import Prepared
from rl.weights.naming import skeleton

_DEFAULT_MAX_SEQ_LEN = 4096
_BUG = re.compile(r"NameError|ModuleNotFoundError|AttributeError: '(Episode|Task|Call)' object")  # Whatever the reply.


def prepare(recipe: Recipe, training: bool = True) -> Prepared:
    if training:
        require_installed(recipe.metrics)
    model = ModelFiles.find(recipe.model)
    max_seq_len = _max_seq_len(recipe, model)
    renderer = Renderer(model, recipe.rollout.chat_template_kwargs)
    critic = _critic_model(recipe, renderer)
    prepared = Prepared(recipe, model, critic, max_seq_len, _teacher(recipe, renderer, max_seq_len))
    if recipe.learner.lora:
        _require_adaptable(recipe, model)
    envs = read_envs(prepared, renderer)
    if training and not recipe.on_rows:
        _try_algorithm(recipe)
    if training and recipe.on_rows:
        prepared.examples = read_examples(prepared, renderer, {name: env.held_out for name, env in envs.items()})
    if recipe.serves and not prepared.held_out:
        raise UserError("envs: the gate needs held-out tasks.\nGive an environment some, such as with `eval: FILE`.")
    if training and not (prepared.train or recipe.on_rows or recipe.serves):
        raise UserError(
            "envs: there is nothing to train on.\nGive at least one environment training tasks and a weight above 0."
        )
    if training and isinstance(stage := recipe.stage, SamplingStage):
        tasks = stage.tasks or sum(map(len, prepared.train.values()))
        if not stage.tasks and len(prepared.train) > 1:  # So that each task is drawn once.
            for name, own in prepared.train.items():
                recipe.envs[name].weight = Schedule(value=len(own))
        recipe.steps = math.ceil(tasks / stage.tasks_per_step)
        recipe.algorithm.groups_per_step = math.ceil(tasks / recipe.steps)
    elif (warmup := recipe.learner.lr.warmup) > recipe.steps:
        prepared.warnings.append(f"learner.lr warms up over {warmup} steps, but the run has only {recipe.steps}.")
    asyncio.run(_try_graders(prepared, {name: env.samples for name, env in envs.items()}))
    return prepared


def _try_algorithm(recipe: Recipe) -> None:
    """Calls the advantage, the loss and the correction on made-up numbers. A broken one raises `UserError`."""
    algorithm, values = recipe.algorithm, torch.linspace(-1, -0.1, 6).view(2, 3)
    advantage = algorithm.advantage.plugin
    advantages_of(advantage.build(), *[[1.0, 0.0]] * len(advantage.inputs()))
    tokens = dict.fromkeys(("sampling_logprobs", "advantages", "entropy", "weight"), values)
    objective = PolicyObjective(
        algorithm.loss.plugin, correction=algorithm.correction.plugin if algorithm.correction else None
    )
    objective(tokens | {"logprobs": values.clone().requires_grad_(), "mask": values < 0})


def _require_adaptable(recipe: Recipe, model: ModelFiles) -> None:
    skeleton(model.config(), recipe.learner.lora)  # It refuses unknown targets.
    if recipe.envs and recipe.rollout.backend != "transformers" and model.config().model_type == "gpt2":
        raise UserError("learner.lora: vLLM has no adapters for GPT-2.\nSet rollout.backend=transformers.")


def _critic_model(recipe: Recipe, renderer: Renderer) -> ModelFiles | None:
    if not (recipe.critic and recipe.critic.model):
        return None
    return _of_same_vocabulary(
        "algorithm.critic.model", recipe.critic.model, renderer, "Use a model of the same family."
    )


def _teacher(recipe: Recipe, renderer: Renderer, max_seq_len: int) -> ModelFiles | None:
    if not isinstance(recipe.stage, DistillConfig):
        return None
    key, remedy = f"stages.{recipe.stage_name}.teacher", "Use a model of the same family, or mode: traces."
    teacher = _of_same_vocabulary(key, recipe.stage.teacher, renderer, remedy)
    if (limit := getattr(teacher.config(), "max_position_embeddings", max_seq_len)) < max_seq_len:
        raise UserError(f"{key}: {teacher.name} has only {limit} positions.\nLower rollout.max_seq_len to that.")
    return teacher


def _of_same_vocabulary(key: str, name: str, renderer: Renderer, remedy: str) -> ModelFiles:
    if (other := ModelFiles.find(name)).tokenizer().get_vocab() != renderer.tokenizer.get_vocab():
        raise UserError(f"{key}: {name} has another vocabulary than the policy, whose tokens it must read.\n{remedy}")
    return other


def _max_seq_len(recipe: Recipe, model: ModelFiles) -> int:
    config = model.config()
    if getattr(config, "quantization_config", None):
        raise UserError(f"model: {model.name} is quantised, and cannot be trained.\nUse its unquantised version.")
    if is_classifier(config):
        raise UserError(f"model: {model.name} is a classifier.\nPut it under `frozen`, for the grader reward_model.")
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


async def _try_graders(prepared: Prepared, samples: dict[str, list[Task]]) -> None:
    """Calls each grader once for each set of columns, to find a column that it needs and a row lacks."""
    graders = {name: env.graders for name, env in prepared.recipe.envs.items()}
    grader_runner = GraderRunner(graders, 1, Path("/dev/null"))
    try:
        for env, tasks in samples.items():
            has_info = not asks_once(prepared.recipe.envs[env].plugin.load())
            for name, task in itertools.product(graders[env], tasks):
                verdict = await grader_runner.call(
                    (env, name), [Episode.from_text(task, str(task.data.get("answer", "0")))]
                )
                if isinstance(verdict, Fault) and verdict.kind == "input":
                    raise UserError(
                        f"{task.place}: the grader {name} cannot grade this task: {verdict.error}.\n"
                        f"Change envs.{env}.graders.{name}, or correct the row."
                    )
                error = verdict.error if isinstance(verdict, Fault) else verdict[0].value is None and verdict[0].error
                if error and _BUG.match(error):
                    raise UserError(f"envs.{env}.graders.{name}: {error}\nCorrect it. docs/plugins.md lists the types.")
                # A made-up episode lacks the `info` that the environment would have returned.
                if error and task is tasks[0] and not (has_info and error.startswith("KeyError")):
                    prepared.warnings.append(f"envs.{env}.graders.{name} failed on a made-up reply: {error}")
    finally:
        grader_runner.close()
