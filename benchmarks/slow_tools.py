"""500 episodes that each hold a sandbox and wait on a slow command, beside quick ones that need the engine.

python -m benchmarks.slow_tools
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

import rl
from rl.engine.client import EngineClient, LocalEngine
from rl.engine.engine import Engine
from rl.engine.protocol import EngineSpec, Sampling
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout.policy import RecordingPolicy
from rl.rollout.runner import play
from rl.testing import tool_call
from rl_envs.terminal import Terminal
from tests.support import models
from tests.support.helpers import in_process

_EPISODES, _SLEEP = 500, ["sleep", "45"]


class _Waiting(RecordingPolicy):
    """Samples for real, but a random model calls no tool, so the first reply is replaced by a call."""

    async def chat(self, messages: list[rl.Message], **_: object) -> rl.Reply:
        reply = await super().chat(messages[1:2])
        return (
            reply
            if len(self.calls) > 1
            else rl.Reply(tool_call("shell", command=" ".join(_SLEEP)), tools=[{"name": "shell"}])
        )


class _Apart(LocalEngine):
    """In a process of its own, as in a run."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine


def _sleepers() -> int:
    return sum(process.info["cmdline"] == _SLEEP for process in psutil.process_iter(["cmdline"]))


async def _measure(model: ModelFiles, engine: LocalEngine) -> None:
    client, renderer, env = EngineClient(engine), Renderer(model), Terminal(tool_timeout_s=120)
    task = next(env.tasks("eval"))

    async def rate() -> float:
        began = time.monotonic()
        outputs = await asyncio.gather(*(client.generate([5, 6, 7], Sampling(64), seed) for seed in range(32)))
        return sum(len(output.ids) for output in outputs) / (time.monotonic() - began)

    alone, before = median([await rate() for _ in range(9)]), set(psutil.Process().children(recursive=True))
    policies = [_Waiting(renderer, client.generate, Sampling(4), 1000, seed) for seed in range(_EPISODES)]
    began, crowd = time.monotonic(), asyncio.gather(*(play(env, task, policy, 600) for policy in policies))
    while _sleepers() < _EPISODES:
        if crowd.done():
            sys.exit("The episodes never all waited at once.")
        await asyncio.sleep(1)
    await asyncio.sleep(2)
    beside, waiting = median([await rate() for _ in range(9)]), _sleepers()
    failed = sum(bool(rollout.error) for rollout in await crowd)
    left = set(psutil.Process().children(recursive=True)) - before
    print(f"The engine sampled {alone:,.0f} tokens/s alone, and {beside:,.0f} while {waiting} episodes waited.")
    print(
        f"All ended after {time.monotonic() - began:.0f} s; {failed} failed; {len(left) + _sleepers()} processes left."
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = ModelFiles(str(models.save(Path(folder))))
        with in_process(Engine, EngineSpec(model, "vllm", 1024), bytes(32)) as engine:
            asyncio.run(_measure(model, _Apart(engine)))


if __name__ == "__main__":
    main()
