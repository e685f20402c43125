"""Transports between real learner ranks and real engines, a user's own among them."""

import dataclasses
import shutil

import pytest
import torch

from rl.core.plugins import Plugin
from rl.engine.engine import Engine
from rl.engine.protocol import EngineSpec, Sampling
from rl.models.files import ModelFiles
from tests.integration.engine.test_engine import BACKENDS, TOLERANCE, Client, serial
from tests.integration.engine.test_families import CONTEXT, gaps
from tests.integration.learner.test_zero import trained
from tests.support.helpers import ROOT, SECRET, in_process
from tests.support.ranks import DEVICE, learner

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def ranks():
    with learner(2 if DEVICE == "cpu" else 1) as ranks:
        yield ranks


@pytest.fixture(scope="module", params=BACKENDS)
def engine(request, tiny):
    spec = EngineSpec(ModelFiles(str(tiny)), request.param, 256, DEVICE, gpu_share=0.3)
    with in_process(Engine, spec, SECRET) as engine:
        yield engine


@pytest.fixture
def through_files(tmp_path):
    """From a file that no process has imported, or could by name."""
    file = shutil.copy(ROOT / "tests/support/folder_transport.py", tmp_path / "mine.py")
    return Plugin("transport", f"{file}:FolderTransport", {"folder": str(tmp_path)})


def new_version(ranks):
    version = next(serial)
    trained(ranks, 1, 3e-3, version)
    return ranks.manifest(version)


def update(engine, ranks, manifest):
    """Checks that the engine then samples from the ranks' weights."""
    client = Client(engine, None)
    (stale,) = client.generate([CONTEXT], Sampling(24, 0.7), [0])
    report = engine.update(manifest, False, None, True)
    (fresh,) = client.generate([CONTEXT], Sampling(24, 0.7), [0])
    assert gaps(ranks, fresh).max() < TOLERANCE < gaps(ranks, stale).max()
    return report


def without_zeromq(manifest):
    """With digests that nothing matches, so that a fallback would raise."""
    parts = []
    for part in manifest.parts:
        chunks = tuple(chunk._replace(digest=chunk.digest[::-1]) for chunk in part.chunks)
        parts.append(dataclasses.replace(part, chunks=chunks))
    return dataclasses.replace(manifest, parts=tuple(parts))


@pytest.mark.parametrize("name", ["a user's", "ipc", "collective"])
def test_a_transport_brings_new_weights(ranks, engine, tiny, through_files, name):
    if (name, DEVICE) == ("collective", "cuda"):
        pytest.skip("NCCL cannot join two processes on one GPU")
    ranks.start(tiny, transport=through_files if name == "a user's" else Plugin("transport", name))
    for _ in range(2):
        assert update(engine, ranks, without_zeromq(new_version(ranks))).direct_fault is None


def test_after_damage_the_engine_falls_back_and_then_uses_the_transport_again(
    ranks, engine, tiny, through_files, tmp_path
):
    manifest = new_version(ranks.start(tiny, transport=through_files))
    buckets = torch.load(tmp_path / "share-0.pt")
    buckets[0][:20_000] = 60
    torch.save(buckets, tmp_path / "share-0.pt")
    assert update(engine, ranks, manifest).direct_fault is None
    update(engine, ranks, without_zeromq(new_version(ranks)))


def test_a_transport_that_fails_on_the_ranks_is_reported_and_stops_nothing(ranks, engine, tiny, through_files):
    broken = dataclasses.replace(through_files, options={"folder": "/no/such/folder"})
    report = update(engine, ranks, new_version(ranks.start(tiny, transport=broken)))
    assert "rank 0 offered nothing" in report.direct_fault and "/no/such/folder" in report.direct_fault
