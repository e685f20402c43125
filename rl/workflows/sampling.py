"""Playing and grading held-out tasks in this process, with an engine but no learner and no actors."""

import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, redirect_stdout
from typing import Any

from rl.config.grader import GraderConfig
from rl.config.load import validate
from rl.config.recipe import FrozenConfig, GradingConfig, Recipe
from rl.core.debugging import run_plugins
from rl.core.environment import environment
from rl.core.errors import UserError
from rl.core.types import Rollout, Task
from rl.engine.client import EngineClient, LocalEngine
from rl.engine.protocol import EngineSpec
from rl.methods.common.preflight import preflight
from rl.methods.common.read_envs import held_out_tasks
from rl.models.rendering import Renderer
from rl.orchestrator.cluster import this_machine
from rl.orchestrator.placement import choose_backend, choose_device
from rl.rollout.endpoint import Endpoint, EndpointPolicy
from rl.rollout.frozen import declared
from rl.rollout.grading.failures import FailureLog
from rl.rollout.grading.outages import OutageWaiter
from rl.rollout.grading.runner import GraderRunner
from rl.rollout.policy import RecordingPolicy
from rl.rollout.runner import EnvRunner, GroupRequest, recording
from rl.runs.monitoring.display import Display
from rl.trainer.evaluation import EvalSpec, Evaluation, Play, evaluate
from rl.trainer.prepared import Prepared

Policies = Callable[[GroupRequest], list[RecordingPolicy]]


def evaluate_once(recipe: Recipe, url: str | None, key_variable: str) -> Evaluation:
    display = Display()
    # Only results go to standard output.
    with declared(recipe.frozen), redirect_stdout(sys.stderr), ExitStack() as cleanup:
        held_out, play = _endpoint(recipe, url, key_variable) if url else _local(recipe, display, cleanup)
        return run_plugins(_evaluate(recipe, held_out, play, display), recipe.is_local)


async def _evaluate(recipe: Recipe, held_out: dict[str, list[Task]], play: Play, display: Display) -> Evaluation:
    def report(kind: str, text: str, **details: Any) -> None:
        display.warn(text)
        if details.get("traceback"):
            display.say(details["traceback"])

    failures = FailureLog(report, recipe.strict)
    with closing(Grading(recipe.graders, recipe.grading, recipe.is_local, display)) as grading:

        async def play_and_grade(request: GroupRequest) -> list[Rollout]:
            rollouts = await grading.graded(play, request)
            failures.record(request.env, rollouts)
            return rollouts

        result = await evaluate(EvalSpec.of(recipe), held_out, play_and_grade)
    for env in held_out:
        failures.require_some_worked(env)
    return result


class Grading:
    """Graders without a grader worker."""

    def __init__(
        self, graders: dict[str, dict[str, GraderConfig]], config: GradingConfig, in_process: bool, display: Display
    ) -> None:
        self._outage_waiter = OutageWaiter(config.outage_s, display.warn)
        self._runner = GraderRunner(graders, config.processes, None, in_process)

    async def graded(self, play: Play, request: GroupRequest) -> list[Rollout]:
        rollouts = await play(request)
        scores = await self._outage_waiter.graded(lambda: self._runner.grade(request.env, rollouts))
        return [dataclasses.replace(rollout, scores=named) for rollout, named in zip(rollouts, scores, strict=True)]

    def close(self) -> None:
        self._runner.close()


def _require_tasks(held_out: dict[str, list[Task]]) -> dict[str, list[Task]]:
    if not any(held_out.values()):
        raise UserError("envs: there are no held-out tasks.\nGive an environment some, such as with `eval: FILE`.")
    return {name: tasks for name, tasks in held_out.items() if tasks}


def _endpoint(recipe: Recipe, url: str, key_variable: str) -> tuple[dict[str, list[Task]], Play]:
    held_out = _require_tasks({name: held_out_tasks(name, env, recipe.eval.tasks) for name, env in recipe.envs.items()})
    settings = {"model": recipe.model, "url": url, "api_key": os.environ.get(key_variable)}
    endpoint, runner = Endpoint(validate(FrozenConfig, settings)), EnvRunner(recipe.envs)
    return held_out, lambda r: runner.run_group(r, [EndpointPolicy(endpoint, r.sampling) for _ in range(r.episodes)])


def _local(recipe: Recipe, display: Display, cleanup: ExitStack) -> tuple[dict[str, list[Task]], Play]:
    prepared = preflight(recipe).prepared
    held_out, runner = _require_tasks(prepared.held_out), EnvRunner(recipe.envs)
    for warning in prepared.warnings:
        display.warn(warning)
    policies = local_policies(prepared, display, cleanup)
    display.phase(f"Playing {sum(map(len, held_out.values()))} tasks")
    return held_out, lambda request: runner.run_group(request, policies(request))


def local_policies(prepared: Prepared, display: Display, cleanup: ExitStack) -> Policies:
    """Loads an engine into this process."""
    recipe, rollout = prepared.recipe, prepared.recipe.rollout
    backend = choose_backend(rollout, recipe.is_local)
    device, dtype = choose_device(recipe.device, recipe.dtype, this_machine())
    display.phase(f"Loading {recipe.model} in {backend}, on {device}")
    quiet = {"VLLM_LOGGING_LEVEL": "ERROR", "TQDM_DISABLE": "1"}
    cleanup.enter_context(environment({name: os.environ.get(name, value) for name, value in quiet.items()}))
    cleanup.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore", FutureWarning)
    length, parallel = prepared.max_seq_len, rollout.tensor_parallel
    settings: dict[str, Any] = {"vllm": rollout.vllm, "float32_logits": recipe.float32_logits}
    engine = LocalEngine(EngineSpec(prepared.model, backend, length, device, dtype, parallel, **settings))
    cleanup.callback(engine.close)
    renderer = Renderer(prepared.model, rollout)
    return functools.partial(recording, renderer, length, EngineClient(engine).generate)
