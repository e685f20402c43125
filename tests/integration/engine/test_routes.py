"""The experts that real engines report, and mixtures whose updates hold buffers or adapted experts."""

import asyncio
import time
from contextlib import closing

import numpy as np
import pytest
import torch

from rl.config.learner import LoraConfig
from rl.core.errors import RunError
from rl.engine.client import LocalEngine
from rl.engine.engine import Engine
from rl.engine.failover import FailoverClient, Route
from rl.engine.protocol import EngineSpec, Output, Request, Sampling
from rl.engine.routes import joined
from rl.engine.self_check import require_consistent
from rl.engine.transformers_backend import TransformersBackend
from rl.models.files import ModelFiles
from rl.weights.adapters import add_adapter, peft_config
from tests import DEVICE
from tests.integration.engine.test_engine import TOLERANCE, Client, gaps, needs_vllm, prompt, serial
from tests.support import mixtures, models
from tests.support.helpers import SECRET, in_process

BACKENDS = [pytest.param("vllm", marks=[needs_vllm, pytest.mark.long]), "transformers"]


class Watched(Engine):
    """Can be held after a number of tokens, and tells what vLLM's scheduler did."""

    hold_at, preemptions = None, 0

    def hold(self, tokens):
        self.hold_at = tokens

    def is_held(self):
        return any(len(running.ids) == self.hold_at for running in list(self._running.values()))

    def preempted(self):
        return self.preemptions

    def _step(self):
        if self.is_held():
            return time.sleep(0.005)
        super()._step()
        if self._spec.backend == "vllm":
            self.preemptions += sum(r.num_preemptions for r in self._backend._core.scheduler.requests.values())


def started(folder, backend, **settings):
    spec = EngineSpec(ModelFiles(str(folder)), backend, 128, DEVICE, records_routes=True, **settings)
    return in_process(Watched, spec, SECRET) if backend == "vllm" else closing(Watched(spec, SECRET))


def submit(engine, contexts, tokens, routes_from=0):
    requests = [
        Request(str(next(serial)), c, Sampling(tokens), next(serial), routes_from=routes_from) for c in contexts
    ]
    engine.submit("routes", requests)
    return {request.id: Output(request.id) for request in requests}


def finish(engine, outputs):
    deadline = time.monotonic() + 120
    while not all(output.finish_reason for output in outputs.values()):
        assert time.monotonic() < deadline
        for news in engine.collect("routes", 0.01):
            output = outputs[news.id]
            output.ids += news.ids
            output.logprobs += news.logprobs
            output.versions += news.versions
            output.routes, output.finish_reason = joined([output.routes, news.routes]), news.finish_reason
    return list(outputs.values())


def assert_routed_by(model, engine, contexts, tokens, routes_from=0):
    for context, output in zip(contexts, finish(engine, submit(engine, contexts, tokens, routes_from)), strict=True):
        assert output.routes.dtype == np.uint8
        np.testing.assert_array_equal(output.routes, mixtures.own_routes(model, context + output.ids)[routes_from:])
        assert gaps(model, context, output).max() < TOLERANCE


@pytest.mark.parametrize("backend", BACKENDS)
def test_routes_are_the_models_with_cached_prefixes_preemption_and_an_update_in_flight(tmp_path, publisher, backend):
    model = models.load(models.save(tmp_path, "glm4_moe"))
    newer = models.perturb(models.load(tmp_path), 0)
    for name, buffer in newer.named_buffers():
        if "correction_bias" in name:
            buffer.neg_()
    # The cache has room for two of the six long replies below.
    with started(tmp_path, backend, vllm={"num_gpu_blocks_override": 14, "block_size": 16}) as engine:
        assert_routed_by(model, engine, [prompt(40), prompt(40), prompt(7, 1)], 8)
        assert_routed_by(model, engine, [prompt(40) + prompt(9, 2)], 8)
        assert_routed_by(model, engine, [prompt(40) + prompt(9, 3)], 8, routes_from=21)
        assert finish(engine, submit(engine, [prompt(40)], 8, routes_from=128))[0].routes is None
        assert_routed_by(model, engine, [prompt(20, seed) for seed in range(6)], 70)
        assert backend != "vllm" or engine.preempted()

        engine.hold(5)
        outputs, deadline = submit(engine, [prompt(40)], 20), time.monotonic() + 60
        while not engine.is_held():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        Client(engine, publisher).update(newer, recompute=True)
        engine.hold(None)
        (output,) = finish(engine, outputs)
        old, new = (mixtures.own_routes(which, prompt(40) + output.ids) for which in (model, newer))
        assert output.versions.count(0) == 5 < len(output.ids) and (old[:44] != new[:44]).any()
        np.testing.assert_array_equal(output.routes, np.concatenate([old[:44], new[44:]]))
        assert_routed_by(newer, engine, [prompt(40)], 8)


def test_a_generation_that_moves_keeps_the_routes_that_it_was_sampled_with(tmp_path):
    folders = {"a": models.save(tmp_path / "a", "mixtral"), "b": models.save(tmp_path / "b", "mixtral", seed=1)}
    specs = {
        name: EngineSpec(ModelFiles(str(f)), "transformers", 64, records_routes=True) for name, f in folders.items()
    }
    with closing(LocalEngine(specs["a"])) as first, closing(LocalEngine(specs["b"])) as second:
        pool, engine, collect = FailoverClient(), first._engine, first.collect
        step, arrived = engine._step, []
        engine._step = lambda: time.sleep(0.005) if any(len(r.ids) == 4 for r in engine._running.values()) else step()

        async def collect_until_lost(client, wait_s):
            if len(arrived) == 4:
                raise ConnectionError("lost")
            outputs = await collect(client, 0.01)
            arrived.extend(token for output in outputs for token in output.ids)
            return outputs

        first.collect = collect_until_lost
        pool.connect({"a": first, "b": second})
        output = asyncio.run(asyncio.wait_for(pool.generate(prompt(6), Sampling(10), 0, Route("a"), 2), 60))
    a, b = (mixtures.own_routes(models.load(folder), prompt(6) + output.ids) for folder in folders.values())
    assert len(output.ids) == 10
    np.testing.assert_array_equal(output.routes, np.concatenate([a[2:9], b[9:]]))


def test_the_trial_at_start_up_finds_a_layer_that_was_not_recorded(tmp_path):
    spec = EngineSpec(ModelFiles(str(models.save(tmp_path, "mixtral"))), "transformers", 24, records_routes=True)
    backend = TransformersBackend(spec)
    require_consistent(backend, spec)
    take = backend._recorder.take
    backend._recorder.take = lambda rows: take(rows) * np.array([[1], [0]], np.uint8)
    with pytest.raises(RunError, match="did not tell the experts"):
        require_consistent(backend, spec)


@needs_vllm
@pytest.mark.long
def test_vllm_gives_the_routes_of_a_prompt_that_it_split_and_beyond_a_window(tmp_path):
    model = models.load(models.save(tmp_path, "gpt_oss"))
    with started(
        tmp_path, "vllm", vllm={"enable_chunked_prefill": True, "max_num_batched_tokens": 32, "max_num_seqs": 4}
    ) as engine:
        for context in (prompt(100), prompt(100) + prompt(5, 1)):
            # Greedy, since a seeded request whose prompt is split crashes vLLM's CPU runner.
            engine.submit("routes", [request := Request(str(next(serial)), context, Sampling(6, 0.0), 0)])
            (output,) = finish(engine, {request.id: Output(request.id)})
            np.testing.assert_array_equal(output.routes, mixtures.own_routes(model, context + output.ids))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("deepseek_v3", None),
        ("deepseek_v3", LoraConfig(rank=4, experts=True)),
        ("mixtral", LoraConfig(rank=4, experts=True, targets=["q_proj"])),
        ("gpt_oss", LoraConfig(rank=4, experts=True)),
        ("glm4_moe", LoraConfig(rank=4)),
    ],
    ids=["deepseek", "deepseek-experts", "mixtral-experts", "gpt_oss-experts", "glm-lora"],
)
def test_the_engine_follows_each_update(tmp_path, publisher, backend, family, lora):
    model = models.load(models.save(tmp_path, family))
    if lora:
        add_adapter(model, peft_config(model, lora))
    with started(tmp_path, backend, lora=lora) as engine, torch.no_grad():
        for seed in (1, 2):
            (stale,) = finish(engine, submit(engine, [prompt(20)], 12))
            models.perturb(model.eval(), seed, "lora_" if lora else "")
            assert gaps(model, prompt(20), stale).max() > 50 * TOLERANCE
            Client(engine, publisher).update(model)
            assert_routed_by(model, engine, [prompt(20), prompt(33, 1)], 12)
