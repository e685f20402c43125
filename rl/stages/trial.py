"""`rl eval`: the evaluation that a run would make, in this process and without Ray."""

import asyncio
import dataclasses
import os
import sys
import warnings
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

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
from rl.runs.files import to_lines
from rl.stages.evaluation import Evaluation, evaluate
from rl.stages.preflight import prepare
from rl.stages.read_envs import held_out_tasks
from rl.stages.result import short
from rl.telemetry.display import Display, score_text

Play = Callable[[GroupRequest], Awaitable[list[Attempt]]]


def evaluate_once(recipe: Recipe, url: str | None, key_variable: str, episodes: Path | None, as_json: bool) -> None:
    display = Display()
    if episodes and not os.access(episodes.parent, os.W_OK):
        raise UserError(f"--episodes: the folder {episodes.parent} cannot be written.\nChoose another.")
    # Only results go to standard output.
    with declared(recipe.frozen), redirect_stdout(sys.stderr), ExitStack() as cleanup:
        held_out, play = _endpoint(recipe, url, key_variable) if url else _local(recipe, display, cleanup)
        result = asyncio.run(_evaluate(recipe, held_out, play, display))
    if episodes:
        episodes.write_text(to_lines(result.episodes))
    if as_json:
        print(to_lines(result.rows), end="")
        return
    for row in result.rows:
        display.say(f"{row['env']}: {score_text(row)}", "bold")
        display.say("  " + ", ".join(f"{name} {mean:.3f}" for name, mean in (row["graders"] | row["parts"]).items()))
        display.say(f"  {row['truncated']:.0%} of replies were cut off")
        graded = [e for e in result.episodes if e["env"] == row["env"] and e["reward"] is not None and e["calls"]]
        for label, pick in (("best", max), ("worst", min)) if graded else ():
            episode = pick(graded, key=lambda episode: episode["reward"])
            asked = short(episode["calls"][0]["messages"][-1]["content"])
            display.say(f"  {label:<6}{asked}\n        {short(episode['completion'])}  (reward {episode['reward']:g})")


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
