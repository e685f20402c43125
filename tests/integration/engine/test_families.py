"""From real learner ranks to real engines: after an update, both give the same log-probabilities."""

import numpy as np
import pytest

from rl.config.learner import LoraConfig
from rl.core.sequences import Sequence
from rl.engine.engine import Engine
from rl.engine.protocol import EngineSpec, Sampling
from rl.models.files import ModelFiles
from tests.integration.engine.test_engine import BACKENDS, TOLERANCE, Client, prompt
from tests.integration.learner.test_zero import trained
from tests.support import models
from tests.support.helpers import SECRET, call, in_process
from tests.support.ranks import DEVICE, learner

pytestmark = pytest.mark.gpu
CONTEXT = prompt(40)


@pytest.fixture(scope="module")
def ranks():
    with learner(2 if DEVICE == "cpu" else 1) as ranks:
        yield ranks


def gaps(ranks, output):
    scored = ranks.score([Sequence.of_calls([call(CONTEXT, output.ids)])], 0.7, False)[0]["logprobs"]
    return np.abs(scored - output.logprobs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "family",
    ["qwen3", "qwen3_moe", "gemma3", *(pytest.param(f, marks=pytest.mark.long) for f in ("llama", "qwen2", "gpt2"))],
)
def test_engine_and_learner_agree_after_an_update(ranks, tmp_path, family, backend):
    folder = models.save(tmp_path, family)
    ranks.start(folder, zero_stage=3)
    with in_process(Engine, EngineSpec(ModelFiles(str(folder)), backend, 256, DEVICE), SECRET) as engine:
        client = Client(engine, None)
        for version in (1, 2):
            (stale,) = client.generate([CONTEXT], Sampling(24, 0.7), [0])
            trained(ranks, 1, 3e-3, version)
            engine.update(ranks.manifest(version))
            assert gaps(ranks, client.generate([CONTEXT], Sampling(24, 0.7), [0])[0]).max() < TOLERANCE
            assert gaps(ranks, stale).max() > 50 * TOLERANCE


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_the_adapter_travels_also_in_flight_and_past_a_sleep(ranks, tiny, backend):
    if (backend, DEVICE) == ("vllm", "cuda"):
        pytest.skip("vLLM has no float32 adapters on GPUs")
    lora = LoraConfig(rank=4)
    ranks.start(tiny, lora=lora)
    spec = EngineSpec(ModelFiles(str(tiny)), backend, 1024, DEVICE, lora=lora, sleeps=True)
    with in_process(Engine, spec, SECRET) as engine:
        client = Client(engine, None)
        engine.update(ranks.manifest(0))
        trained(ranks, 2, 1e-2)
        manifest = ranks.manifest(1)
        outputs = client.submit([CONTEXT] * 16, Sampling(300, 0.7), list(range(16)))
        client.wait(lambda: all(output.ids for output in outputs))
        report = engine.update(manifest, True)
        engine.set_asleep(True)
        engine.set_asleep(False)
        client.wait(lambda: all(output.finish_reason for output in outputs))
    assert 0 < report.bytes < (tiny / "model.safetensors").stat().st_size / 10
    spanning = [output for output in outputs if set(output.versions) == {0, 1}]
    assert spanning
    for output in spanning[:4]:
        swap, gap = output.versions.index(1), gaps(ranks, output)
        assert gap[swap:].max() < TOLERANCE < gap[:swap].max()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_change_to_each_kind_of_tensor_on_the_ranks_reaches_the_engine(ranks, tiny, backend):
    ranks.start(tiny, zero_stage=3)
    with in_process(Engine, EngineSpec(ModelFiles(str(tiny)), backend, 256, DEVICE), SECRET) as engine:
        client = Client(engine, None)
        kinds = sorted({name.split(".")[-2] for name in ranks.masters()})
        (output,) = client.generate([CONTEXT], Sampling(16, 0.7), [0])
        for version, kind in enumerate(kinds, 1):
            ranks.perturb(f".{kind}.")
            assert gaps(ranks, output).max() > 10 * TOLERANCE, kind
            engine.update(ranks.manifest(version))
            (output,) = client.generate([CONTEXT], Sampling(16, 0.7), [0])
            assert gaps(ranks, output).max() < TOLERANCE, kind
    assert len(kinds) == 11
