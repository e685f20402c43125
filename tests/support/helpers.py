import asyncio
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import rl
from rl.config.anchoring import anchor_plugin
from rl.config.grader import GraderConfig
from rl.config.layers import Layers
from rl.core.sequences import Sequence
from rl.core.types import Rollout
from rl.rollout.grading.runner import GraderRunner
from rl.weights.manifest import WeightManifest
from rl.weights.naming import layout_of, streamed_tensors
from tests.support import models
from tests.support.processes import in_process as in_process

ROOT = Path(__file__).parents[2]
SECRET = bytes(range(32))


def public_data(name):
    path = Path(os.environ.get("RL_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not there. Set RL_DATA to the folder of public data sets.")
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def episode(text, **data):
    return rl.Episode.from_text(rl.Task("task", "Question", data), text)


def grade(use, episodes, processes=2, **options):
    """Scores from the real runner and its processes, as one group."""

    async def run():
        config = GraderConfig(use=use, **options)
        layers = Layers()
        layers.add({"grader": {"use": use, **options}}, Path.cwd())
        config = anchor_plugin(config, ("grader",), layers)
        grader_runner = GraderRunner({"env": {"grader": config}}, processes)
        try:
            return [scores["grader"] for scores in await grader_runner.grade("env", [Rollout(e) for e in episodes])]
        finally:
            grader_runner.close()

    return asyncio.run(run())


def rl_command(*arguments, cwd, timeout=400, env=None):
    command = [sys.executable, "-m", "rl", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout)


def publish(publisher, model, version):
    layout = layout_of(model, model.dtype)
    return WeightManifest(version, layout, (publisher.publish(list(layout.slots), streamed_tensors(model).items()),))


def call(context, sampled, logprobs=None):
    logprobs = [0.0] * len(sampled) if logprobs is None else list(logprobs)
    return rl.Call("", messages=[], context_ids=list(context), sampled_ids=list(sampled), logprobs=logprobs)


def random_episodes(seed, groups=3, size=4, longest=20):
    """Lists of calls with uneven lengths, shared prefixes, twins, second turns and rewritten history."""
    random = np.random.default_rng(seed)

    def ids(low, high):
        return random.integers(0, models.VOCABULARY, random.integers(low, high + 1)).tolist()

    system, episodes = ids(5, 5), []
    for _ in range(groups):
        prompt, opening = system + ids(1, longest), ids(2, 2)
        for index in range(size):
            reply = opening + ids(0, longest) * (index > 1)
            calls = [call(prompt, reply)]
            if index % 4 == 2:
                calls.append(call(prompt + reply + ids(1, 6), ids(1, 9)))
            if index % 4 == 3:
                calls.append(call(prompt + ids(3, 6), ids(1, 9)))
            episodes.append(calls)
    return episodes


def plain_logprobs(model, calls, temperature=1.0):
    return torch.cat([models.logprobs(model, c.context_ids, c.sampled_ids, temperature) for c in calls])


def sequences_of(model, episodes, advantages, noise=0.3, temperature=1.0):
    """Sequences as if a slightly different policy had sampled them, so that some ratios are clipped."""
    random, sequences = np.random.default_rng(0), []
    for calls, advantage in zip(episodes, advantages, strict=True):
        sequence = Sequence.of_calls(calls)
        exact = plain_logprobs(model, calls, temperature).detach().cpu().numpy()
        sequence.fill("sampling_logprobs", exact + noise * random.normal(size=len(exact)))
        sequence.fill("advantages", advantage)
        sequences.append(sequence)
    return sequences


def plain_grpo_gradients(model, episodes, sequences, temperature=1.0):
    """GRPO written out on separate sequences, with none of the learner's code."""
    model.zero_grad()
    total = 0
    for calls, sequence in zip(episodes, sequences, strict=True):
        sampling, advantages = (
            torch.tensor(sequence.fields[k]).to(model.device) for k in ("sampling_logprobs", "advantages")
        )
        ratio = (plain_logprobs(model, calls, temperature) - sampling).exp()
        total = total - torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum()
    (total / sum(len(c.sampled_ids) for calls in episodes for c in calls)).backward()
    return take_gradients(model)


def take_gradients(model):
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return gradients


def assert_same_gradients(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    scale = max(gradient.abs().max() for gradient in expected.values())
    assert scale > 0
    for name in expected:
        assert (torch.as_tensor(actual[name]) - expected[name]).abs().max() <= tolerance * scale, name
