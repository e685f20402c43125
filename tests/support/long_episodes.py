"""Episodes of a tool-calling agent, of any length, through the real policy. Only the engine is scripted."""

import asyncio
import json
import random
import re

import numpy as np

import rl
from rl.core.types import Rollout
from rl.engine.protocol import Output, Sampling
from rl.rollout.policy import RecordingPolicy

_WORDS = re.findall(r"\w+", "the answer is in another file, so read that one and run every test before you report")
_LOOK = {"name": "look", "description": "Looks something up.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": _LOOK}]


class Script:
    """Each turn's reply and tool result, which together add about `turn_tokens` to the context."""

    def __init__(self, renderer, calls, turn_tokens=1280, experts=0):
        self.renderer, self._experts, chance = renderer, experts, random.Random(0)

        def prose():
            ids = renderer.encode_plain(" ".join(chance.choices(_WORDS, k=turn_tokens))).ids
            return renderer.decode(ids[1 : turn_tokens // 2 - 20]).strip()

        call = json.dumps({"name": "look", "arguments": {}})
        texts = [f"{prose()}\n<tool_call>\n{call}\n</tool_call>" for _ in range(calls)]
        self.replies = [
            [*renderer.tokenizer.encode(t, add_special_tokens=False, verbose=False), min(renderer.stop_ids)]
            for t in texts
        ]
        self.logprobs = [(-np.random.default_rng(0).random(len(ids), np.float32)).tolist() for ids in self.replies]
        self.results = [prose() for _ in range(calls)]
        self.question = prose()

    def play(self, on_request=lambda context: None):
        turns = zip(self.replies, self.logprobs, strict=True)

        async def generate(context, sampling, seed, routes_from=0):
            on_request(context)
            ids, logprobs = next(turns)
            output = Output("", ids, logprobs, [0] * len(ids), "stop")
            if self._experts:
                output.routes = routes_of((context + ids)[:-1], self._experts)[routes_from:]
            return output

        policy, task = (
            RecordingPolicy(self.renderer, generate, Sampling(10_000), 1_000_000, 0),
            rl.Task("t", self.question),
        )

        async def run():
            messages = list(task.messages)
            for result in self.results:
                reply = await policy.chat(messages, tools=json.loads(json.dumps(TOOLS)))
                (call,) = reply.tool_calls
                messages += [
                    reply.message,
                    {"role": "tool", "tool_call_id": call.id, "name": "look", "content": result},
                ]

        asyncio.run(run())
        return Rollout(rl.Episode(task, policy.calls))


def routes_of(ids, experts):
    """They depend on each token and its position, so a row in the wrong place shows."""
    return ((np.array(ids) + np.arange(len(ids))) % experts).astype(np.uint8).reshape(-1, 1, 1)
