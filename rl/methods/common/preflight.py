"""The checks that every method makes before weights load."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from rl.config.env import EnvConfig
from rl.config.recipe import Recipe
from rl.core.api import asks_once
from rl.core.debugging import run_plugins
from rl.core.errors import UserError
from rl.core.types import Episode, Task
from rl.data.tasks import TaskSet
from rl.learner.optimizer_trial import check_optimizer
from rl.methods.common.hook_checks import try_curricula
from rl.methods.common.model_checks import max_seq_len_of, require_lora, require_room_for_prompt, require_trainable
from rl.methods.common.parallel_checks import require_parallelism
from rl.methods.common.read_envs import read_envs
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout.agents.env import AgentEnv
from rl.rollout.grading.runner import GraderRunner
from rl.rollout.grading.verdict import Fault, Verdict
from rl.trainer.own_callbacks import require_callbacks
from rl.trainer.prepared import Prepared

_BUG = re.compile(r"NameError|ModuleNotFoundError|AttributeError: '(Episode|Task|Call)' object")  # Whatever the reply.


class Preflight(NamedTuple):
    """The result of `preflight`, with what a method needs to read data of its own."""

    prepared: Prepared
    renderer: Renderer
    evaluated: dict[str, TaskSet]
    """All of each environment's held-out tasks, which must not be trained on."""


def preflight(recipe: Recipe) -> Preflight:
    """Checks the model, reads the environments' tasks, and tries each grader."""
    require_callbacks(recipe.callbacks)
    model = ModelFiles.find(recipe.model)
    if model.has_config:  # A preview needs only a tokenizer.
        require_trainable(model)
        require_parallelism(model, recipe)
        require_lora(model, recipe)
    reply = max(recipe.rollout.max_new_tokens, recipe.eval.max_new_tokens or 0)
    max_seq_len = max_seq_len_of(model, recipe.rollout.max_seq_len, reply)
    if recipe.envs:
        require_room_for_prompt(reply, max_seq_len)

    prepared, renderer = Prepared(recipe, model, max_seq_len), Renderer(model, recipe.rollout)
    if recipe.envs:
        offers_tools = any(_offers_tools(env) for env in recipe.envs.values())
        renderer.require_readable(calls=offers_tools)
        if offers_tools:
            spelling = "the model's own format" if renderer.template.dialect.native_calls else "the Hermes format"
            prepared.notes.append(f"Tool calls are in {spelling}, and read by the parser {renderer.round_trip.name}")
    envs = read_envs(prepared, renderer)
    if any(task.tools for env in envs.values() for task in env.samples):
        renderer.require_readable(calls=True)
    try_curricula(prepared)
    prepared.warnings += check_optimizer(recipe.learner)
    prepared.scores = [env for env in prepared.held_out if recipe.envs[env].graders]
    samples = {name: env.samples for name, env in envs.items()}
    prepared.warnings += run_plugins(_try_graders(recipe.envs, samples, recipe.is_local), recipe.is_local)
    return Preflight(prepared, renderer, {name: env.held_out for name, env in envs.items()})


def _offers_tools(env: EnvConfig) -> bool:
    """Other environments may offer some too. For those, the same check is made at their first call."""
    kind = env.plugin.load()
    return issubclass(kind if isinstance(kind, type) else type(kind), AgentEnv)


def require_training_tasks(prepared: Prepared) -> None:
    recipe = prepared.recipe
    if not prepared.train:
        raise UserError(
            "envs: there is nothing to train on.\nGive at least one environment training tasks and a weight above 0."
        )
    weights = {name: recipe.envs[name].weight for name in prepared.train}
    # The groups of the last steps are drawn ahead, on the weights of an earlier one.
    last_draw = max(0, recipe.steps - 1 - recipe.rollout.most_staleness)
    ends = [weight.steps for weight in weights.values() if weight.steps and weight.steps < last_draw]
    for step in sorted({0, last_draw, *ends}):
        if not any(weight.at(step, recipe.steps) for weight in weights.values()):
            keys = " and ".join(f"envs.{name}.weight" for name in weights)
            raise UserError(
                f"{keys}: every weight is 0 after {step} of the run's {recipe.steps} steps, so no task can be drawn.\n"
                "Weights are shares of the mixture. Keep one above 0, such as with `final` in its schedule."
            )


def of_same_vocabulary(key: str, name: str, renderer: Renderer, remedy: str) -> ModelFiles:
    """A second model, which must read the policy's tokens."""
    other = ModelFiles.find(name)
    if other.tokenizer().get_vocab() != renderer.tokenizer.get_vocab():
        raise UserError(f"{key}: {name} has another vocabulary than the policy, whose tokens it must read.\n{remedy}")
    return other


async def _try_graders(envs: dict[str, EnvConfig], samples: dict[str, list[Task]], in_process: bool) -> list[str]:
    """Calls each grader once for each set of columns, to find one that it needs and a row lacks. Gives warnings."""
    runner = GraderRunner({name: env.graders for name, env in envs.items()}, 1, Path("/dev/null"), in_process)
    warnings = []
    try:
        for env, tasks in samples.items():
            has_info = not asks_once(envs[env].plugin.load())
            for name, task in itertools.product(envs[env].graders, tasks):
                made_up = Episode.from_text(task, str(task.data.get("answer", "0")))
                verdict = await runner.call((env, name), [made_up])
                error = _error_in(verdict, env, name, task, skipping_hint(env, envs[env]))
                # A made-up episode lacks the `info` that the environment would have returned.
                if error and task is tasks[0] and not (has_info and error.startswith("KeyError")):
                    warnings.append(f"envs.{env}.graders.{name} failed on a made-up reply: {error}")
    finally:
        runner.close()
    return warnings


def skipping_hint(name: str, env: EnvConfig) -> str:
    can_skip = "skip_unusable" in env.plugin.parameters()
    return f" To leave out such rows, set envs.{name}.skip_unusable=0.05." if can_skip else ""


def _error_in(verdict: Verdict, env: str, grader: str, task: Task, skipping: str) -> str | None:
    """Raises if every reply would fail in the same way."""
    if not isinstance(verdict, Fault):
        return verdict[0].error if verdict[0].value is None else None
    if verdict.kind == "input":
        raise UserError(
            f"{task.place}: the grader {grader} cannot grade this task: {verdict.error.rstrip('.')}.\n"
            f"Change envs.{env}.graders.{grader}, or correct the row.{skipping}"
        )
    if _BUG.match(verdict.error):
        raise UserError(
            f"envs.{env}.graders.{grader}: {verdict.error}\nCorrect it. `help(rl.Episode)` lists its fields."
        )
    return verdict.error
