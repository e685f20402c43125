"""Generations on real engines that come and go."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rl.core.errors import RunError, Superseded
from rl.engine.client import LocalEngine
from rl.engine.failover import FailoverClient, Route
from rl.engine.protocol import EngineSpec, Request, Sampling
from rl.models.files import ModelFiles
from tests.integration.engine.test_engine import gaps, prompt
from tests.support import models
from tests.support.helpers import publish


@pytest.fixture
def engines(tiny, publisher):
    links = {name: LocalEngine(EngineSpec(ModelFiles(str(tiny)), "transformers", 256)) for name in "ab"}
    for link in links.values():
        link._engine._receiver._secret = publisher._secret
    yield links
    for link in links.values():
        link.close()


def generate(links, sampling, route, stall_after=None):
    """Engine a stalls after that many tokens, and is then taken out of service."""
    engine, pool = links["a"]._engine, FailoverClient()
    step = engine._step
    engine._step = lambda: (
        time.sleep(0.01) if any(len(r.ids) == stall_after for r in engine._running.values()) else step()
    )

    async def run():
        pool.connect(links)
        work = asyncio.ensure_future(pool.generate(prompt(6), sampling, 5, route))
        if stall_after:
            await asyncio.wait([work], timeout=2.5)
            pool.connect({"b": links["b"]})
        return await asyncio.wait_for(work, 60)

    return asyncio.run(run())


def test_a_generation_goes_on_from_its_tokens_within_its_budget(engines, tiny):
    whole = generate(engines, Sampling(12), Route("a"))
    joined = generate(engines, Sampling(12), Route("a"), stall_after=5)
    assert joined.ids[:5] == whole.ids[:5] and joined.ids[5:] != whole.ids[5:] and len(joined.ids) == 12
    assert gaps(models.load(tiny), prompt(6), joined).max() < 1e-3


def test_a_stop_string_is_found_across_two_engines(engines):
    whole, tokenizer = generate(engines, Sampling(12, 0.0), Route("a")), models.tokenizer()
    stop = tokenizer.decode(whole.ids[:4])
    assert stop not in tokenizer.decode(whole.ids[:3])
    assert generate(engines, Sampling(12, 0.0, stop=(stop,)), Route("a"), stall_after=3).ids == whole.ids[:4]


def test_an_engine_that_is_behind_serves_no_newer_group(engines, publisher, tiny):
    engines["b"]._engine.update(publish(publisher, models.load(tiny), 3))
    assert set(generate(engines, Sampling(4), Route("a", min_version=3)).versions) == {3}


def test_half_loaded_weights_never_serve(engines, publisher, tiny):
    engine = engines["a"]._engine
    engine._backend._parameters.popitem()
    with pytest.raises(KeyError):
        engine.update(publish(publisher, models.perturb(models.load(tiny), 0), 1))
    for use in (lambda: engine.check(60), lambda: engine.submit("client", [Request("r", prompt(3), Sampling(1), 0)])):
        with pytest.raises(RunError, match="The engine failed"):
            use()


def test_a_fetch_from_a_dead_learner_can_be_abandoned(engines, publisher, tiny):
    engine, version = engines["a"]._engine, publish(publisher, models.load(tiny), 1)
    publisher.close()
    publisher._snapshots.clear()  # A dead process's memory goes with it.
    with ThreadPoolExecutor() as threads:
        update = threads.submit(engine.update, version)
        engine.abandon(1)
        assert isinstance(update.exception(timeout=30), Superseded) and engine.version == 0
