"""How vLLM is run on GPUs, as far as its CPU build can show."""

import asyncio
import dataclasses
import itertools
import logging
import os
import re
from types import SimpleNamespace

import pytest

from rl.core.errors import RunError
from rl.engine.engine import Engine
from rl.engine.protocol import EngineSpec, Sampling
from rl.engine.self_check import require_consistent
from rl.engine.transformers_backend import TransformersBackend
from rl.engine.vllm_backend import engine_arguments, set_environment
from rl.models.files import ModelFiles
from rl.orchestrator.background import BackgroundTasks
from rl.orchestrator.engine_pool import start_engine
from rl.orchestrator.runtime.actor import ActorLost
from tests.integration.engine.test_engine import TOLERANCE, Client, gaps, needs_vllm, prompt
from tests.support import models
from tests.support.helpers import SECRET, in_process

ON_A_GPU = EngineSpec(ModelFiles("."), "vllm", 256, "cuda", "bfloat16")


@pytest.mark.parametrize(
    ("changes", "tuned"), [({}, True), ({"conservative": True}, False), ({"deterministic": True}, False)]
)
def test_on_a_gpu_vllm_keeps_its_own_runner_and_scheduling(monkeypatch, tiny, changes, tuned):
    monkeypatch.setattr(os, "environ", {})
    spec = dataclasses.replace(ON_A_GPU, model=ModelFiles(str(tiny)), **changes)
    set_environment(spec)
    assert ("VLLM_USE_V2_MODEL_RUNNER" not in os.environ) == ("async_scheduling" not in engine_arguments(spec)) == tuned


@needs_vllm
def test_fp8_is_a_method_that_vllm_applies_to_unquantised_weights(tiny):
    from vllm.config.quantization import _ONLINE_SHORTHANDS

    spec = dataclasses.replace(ON_A_GPU, model=ModelFiles(str(tiny)), quantization="fp8")
    assert engine_arguments(spec)["quantization"] in _ONLINE_SHORTHANDS


class Overlapping(Engine):
    """Real vLLM with a step always in flight, which its CPU platform would otherwise switch off."""

    def __init__(self, spec, secret):
        set_environment(spec)
        from vllm.platforms.cpu import CpuPlatform

        check = CpuPlatform.check_and_update_config

        def keep_scheduling(config):
            check(config)
            config.scheduler_config.async_scheduling = True

        CpuPlatform.check_and_update_config = staticmethod(keep_scheduling)
        self._logged, self._drained = [], 0
        super().__init__(spec, secret)
        logging.getLogger("vllm").addHandler(handler := logging.Handler())
        handler.emit = lambda record: self._logged.append(record.getMessage())
        drain = self._backend.drain

        def counted():
            tokens = drain()
            self._drained += len(tokens)
            return tokens

        self._backend.drain = counted

    def seen(self):
        return self._backend.describe(), self._drained, self._logged

    def check_itself(self):
        self._on_thread(lambda: require_consistent(self._backend, self._spec)).result(120)


@needs_vllm
def test_with_steps_in_flight_each_token_still_has_the_version_that_computed_it(tiny, publisher):
    versions, context = {}, prompt(40)
    with in_process(Overlapping, EngineSpec(ModelFiles(str(tiny)), "vllm", 1024), SECRET) as engine:
        client = Client(engine, publisher)
        engine.check_itself()
        checked = engine.seen()[1]
        model = models.load(tiny)
        versions[client.update(model)] = model
        outputs = client.submit([context] * 16, Sampling(400, 0.6), list(range(16)))
        digits = client.submit([context], Sampling(400, 0.6).constrained("start: /[0-9]{380}/"), [0])
        for seed in range(2):
            client.wait(lambda: any(output.versions[-1:] == [max(versions)] for output in outputs))
            model = models.perturb(models.load(tiny), seed)
            versions[client.update(model, True)] = model
        engine.set_asleep(True)
        engine.set_asleep(False)
        client.wait(lambda: all(output.finish_reason for output in outputs + digits))
        description, drained, logged = engine.seen()
    # Without a usage context, vLLM would take 128.
    assert "256 sequences" in description and "with asynchronous" in description and drained > checked > 0
    assert any(set(output.versions) == set(versions) for output in outputs)
    assert re.fullmatch(r"\d{380}", models.tokenizer().decode(digits[0].ids[:-1])) and len(set(digits[0].versions)) > 1
    for output, (version, model) in itertools.product(outputs, versions.items()):
        own = [at for at, label in enumerate(output.versions) if label == version]
        assert (gaps(model, context, output, 0.6)[own] < TOLERANCE).all()
    assert not [line for line in logged if "Failed to load" in line]


def test_an_engine_whose_samples_disagree_with_its_scores_fails_its_check(tiny):
    backend = TransformersBackend(spec := EngineSpec(ModelFiles(str(tiny)), "transformers", 256))
    step = backend.step

    backend.step = lambda: [token._replace(logprob=token.logprob - 1) for token in step()]
    with pytest.raises(RunError, match="differ by 1"):
        require_consistent(backend, spec)


def test_an_engine_that_fails_with_the_gpu_defaults_is_started_again_without_them():
    supervisor, asked = SimpleNamespace(gpu_defaults_work={}, background=BackgroundTasks()), []

    async def call(method, spec, timeout_s):
        if method == "start":
            asked.append(spec.overlaps_steps)
            raise RunError("engine-0 failed: no kernel image")

    remote = SimpleNamespace(name="engine-0", call=call)
    with pytest.raises(ActorLost, match=r"no kernel image\..* gives way"):
        asyncio.run(start_engine(supervisor, remote, ON_A_GPU))
    with pytest.raises(RunError) as final:
        asyncio.run(start_engine(supervisor, remote, ON_A_GPU))
    assert asked == [True, False] and not isinstance(final.value, ActorLost)
