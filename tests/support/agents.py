"""An environment with every agentic feature, and a tiny model that has been taught to use them."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

import torch

import rl
from rl.engine.protocol import Output, Sampling
from rl.models.chat import samples
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout import frozen
from rl.rollout.policy import RecordingPolicy
from tests.support import models
from tests.unit.rollout.test_rollout import FORGETFUL

# Tools are left out of the prompt, which a model this small has no use for.
_OFFER = "{% if tools and tools[0].function.description == 'X' %}X{% endif %}".replace("X", samples.DESCRIPTION)
_CALLS = (
    "{% for c in m.tool_calls or [] %}{{ '[' if loop.first }}{{ c.function.name }}("
    "{% for key, value in c.function.arguments.items() %}{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}"
    "{% endfor %}){{ ']' if loop.last else ', ' }}{% endfor %}"
)
TEMPLATE = FORGETFUL.replace("{% for m in", _OFFER + "{% for m in").replace("<|end|>", _CALLS + "<|end|>")
LEADER = [
    "<think>hello</think>[find()]",
    "[prune_chunks(ids=['a'])]",
    "[delegate(task='1'), delegate(task='2')]",
    "[find(big=1)]",
    "the answer",
]


@dataclass
class Everything(rl.AgentEnv):
    prune: bool = True
    subagent: str | None = "helper"
    summarise_at: int | None = 230
    max_turns: int = 6

    def tasks(self, split):
        return [rl.Task(str(n), "What", {"n": n}) for n in range(8)] if split == "train" else []

    @asynccontextmanager
    async def setup(self, scene):
        async def find(big: int = 0) -> list[rl.Chunk]:
            return [rl.Chunk("a", "hello" + " world" * 130 * big), rl.Chunk("b", "world")]

        scene.tools.append(find)
        yield


def play_scripted(folder):
    """Saves a model, and plays `LEADER` with two endings. Gives the episodes, and every call's context and reply."""
    renderer, calls, episodes = Renderer(ModelFiles(str(models.save(folder, template=TEMPLATE)))), [], []

    def policy(*texts):
        replies = iter(texts)

        async def generate(context, *_):
            ids = [*renderer.tokenizer.encode(next(replies), add_special_tokens=False), models.EOS]
            calls.append((context, ids))
            return Output("", ids, [0.0] * len(ids), [0] * len(ids), "stop")

        return RecordingPolicy(renderer, generate, Sampling(99), 999, 0)

    before = frozen._declared
    try:
        for last in ("1", "no"):
            frozen._declared = {"helper": policy("guess", "guess")}
            task, leader = rl.Task("0", "What"), policy(*LEADER, last)
            info = asyncio.run(Everything().run(task, leader))
            assert info["summaries"] == 1
            episodes.append(rl.Episode(task, leader.calls, info))
    finally:
        frozen._declared = before
    return episodes, calls


def teach(folder):
    """Fits a model to one scripted episode. Its last word stays a toss-up, so that groups have signal."""
    _, calls = play_scripted(folder)
    calls = list({(tuple(context), tuple(ids)): None for context, ids in calls})
    model = models.load(folder)
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    for _ in range(100):
        optimizer.zero_grad()
        (-torch.cat([models.logprobs(model, *call) for call in calls]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.save_pretrained(folder)
    return folder
