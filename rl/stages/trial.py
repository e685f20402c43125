"""The evaluation that a run would make, in this process and without Ray."""

import asyncio
import dataclasses
import os
import sys
import warnings
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, redirect_stdout

from rl.config.load import validate
from rl.config.schema import FrozenConfig, Recipe
from rl.core.errors import UserError
from rl.core.types import Attempt, Task
from rl.engine.client import EngineClient, LocalEngine
from rl.engine.protocol import EngineSpec
from rl.grading.outages import Patience
from rl.grading.panel import Panel
from rl.orchestrator.cluster import this_machine
from rl.orchestrator.placement import choose_backend, choose_device
from rl.rollout.endpoint import Endpoint, EndpointPolicy
from rl.rollout.frozen import declared
from rl.rollout.rendering import Renderer
from rl.rollout.runner import EnvRunner, GroupRequest, recording
from rl.stages.evaluation import Evaluation, evaluate
from rl.stages.preflight import prepare
from rl.stages.read_envs import held_out_tasks
from rl.telemetry.display import Display

Play = Callable[[GroupRequest], Awaitable[list[Attempt]]]


def evaluate_once(recipe: Recipe, url: str | None, key_variable: str) -> Evaluation:
    display = Display()
    # Only results go to standard output.
    with declared(recipe.frozen), redirect_stdout(sys.stderr), ExitStack() as cleanup:
        held_out, play = _endpoint(recipe, url, key_variable) if url else _local(recipe, display, cleanup)
        return asyncio.run(_evaluate(recipe, held_out, play, display))


async def _evaluate(recipe: Recipe, held_out: dict[str, list[Task]], play: Play, display: Display) -> Evaluation:
    panel = Panel({name: env.graders for name, env in recipe.envs.items()}, recipe.grading.processes)
    patience = Patience(recipe.grading.outage_s, display.warn)

    async def graded(request: GroupRequest) -> list[Attempt]:
        attempts = await play(request)
        scores = await patience.graded(lambda: panel.grade(request.env, attempts))
        return [dataclasses.replace(attempt, scores=named) for attempt, named in zip(attempts, scores, strict=True)]

    try:
        return await evaluate(recipe, held_out, graded)
    finally:
        panel.close()


def _require_tasks(held_out: dict[str, list[Task]]) -> dict[str, list[Task]]:
    if not any(held_out.values()):
        raise UserError("envs: there are no held-out tasks.\nGive an environment some, such as with `eval: FILE`.")
    return {name: tasks for name, tasks in held_out.items() if tasks}


def _endpoint(recipe: Recipe, url: str, key_variable: str) -> tuple[dict[str, list[Task]], Play]:
    held_out = _require_tasks({name: held_out_tasks(recipe, name) for name in recipe.envs})
    settings = {"model": recipe.model, "url": url, "api_key": os.environ.get(key_variable)}
    endpoint, runner = Endpoint(validate(FrozenConfig, settings)), EnvRunner(recipe.envs)
    return held_out, lambda r: runner.run_group(r, [EndpointPolicy(endpoint, r.sampling) for _ in range(r.episodes)])


def _local(recipe: Recipe, display: Display, cleanup: ExitStack) -> tuple[dict[str, list[Task]], Play]:
    prepared, rollout = prepare(recipe, training=False), recipe.rollout
    held_out, backend = _require_tasks(prepared.held_out), choose_backend(recipe)
    for warning in prepared.warnings:
        display.warn(warning)
    device, dtype = choose_device(recipe, this_machine())
    display.phase(f"Loading {recipe.model} in {backend}, on {device}")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("TQDM_DISABLE", "1")
    warnings.simplefilter("ignore", FutureWarning)
    length, parallel = prepared.max_seq_len, rollout.tensor_parallel
    engine = LocalEngine(EngineSpec(prepared.model, backend, length, device, dtype, parallel, vllm=rollout.vllm))
    cleanup.callback(engine.close)
    display.phase(f"Playing {sum(map(len, held_out.values()))} tasks")
    client, runner = EngineClient(engine), EnvRunner(recipe.envs)
    renderer = Renderer(prepared.model, rollout.chat_template_kwargs)
    return held_out, lambda request: runner.run_group(request, recording(renderer, length, client.generate, request))
