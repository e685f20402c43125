"""Top-p, top-k and grammars on both engines: the sets that they record, and the learner's agreement with them."""

import asyncio
import dataclasses
import json
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch

from rl.config.rollout import RolloutConfig
from rl.core.errors import InfrastructureError
from rl.core.forms import ReplyForm, UnsupportedForm
from rl.core.kept_sets import NUCLEUS_LIMIT
from rl.core.sequences import Path
from rl.engine.client import EngineClient
from rl.engine.engine import Engine
from rl.engine.failover import Route
from rl.engine.grammars import Grammars
from rl.engine.protocol import EngineSpec, Output, Request, Sampling
from rl.engine.vllm_kept_sets import KeptSetReader
from rl.learner.scorer import Scorer
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from tests import DEVICE
from tests.integration.engine import test_failover
from tests.integration.engine.test_engine import BACKENDS, TOLERANCE, needs_vllm, prompt
from tests.support import models
from tests.support.helpers import SECRET, in_process, publish
from tests.unit.learner.test_kept_sets import as_lists

pytestmark = pytest.mark.gpu
engines = test_failover.engines
VOCABULARY = 2048  # More than a nucleus may hold.
CONTEXTS = [prompt(length, length) for length in (1, 7, 40)]
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 20, 300]}, "s": {"type": "string", "maxLength": 6}},
    "required": ["n", "s"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("wide"), vocab_size=VOCABULARY, initializer_range=0.1)


@pytest.fixture(scope="module", params=BACKENDS)
def engine(request, folder):
    spec = EngineSpec(ModelFiles(str(folder)), request.param, 128, DEVICE, gpu_share=0.3)
    with in_process(Engine, spec, SECRET) as engine:
        yield engine


class Link:
    """Collects often, so that a reply arrives in pieces."""

    def __init__(self, engine):
        self._engine = engine

    async def submit(self, client, requests):
        self._engine.submit(client, requests)

    async def collect(self, client, wait_s):
        return self._engine.collect(client, 0.005)


def generate(engine, asked):
    """For pairs of a context and a sampling, all in one batch."""

    async def run():
        client = EngineClient(Link(engine))
        work = (client.generate(context, sampling, seed) for seed, (context, sampling) in enumerate(asked))
        return await asyncio.wait_for(asyncio.gather(*work), 120)

    return asyncio.run(run())


def training(**keys):
    return Sampling.for_training(RolloutConfig(max_new_tokens=12, **keys))


@torch.no_grad()
def learners_gap(model, context, output, temperature):
    ids = np.array(context + output.ids, np.int32)
    path = Path(ids, np.arange(len(context), len(ids)), kept=output.kept)
    return (Scorer(model)([path], temperature)["logprobs"] - torch.tensor(output.logprobs)).abs().max()


@torch.no_grad()
def assert_sets_follow_the_definition(model, context, output, sampling):
    """Rounding may move a set's edge by one token."""
    logits = model(torch.tensor([context + output.ids])).logits[0, len(context) - 1 : -1] / sampling.temperature
    for row, kept, token in zip(logits, as_lists(output.kept), output.ids, strict=True):
        best = row.topk(sampling.top_k)
        size = 1 + int((best.values.double().softmax(0).cumsum(0)[:-1] < sampling.top_p).sum())
        assert token in kept and len(set(kept)) == len(kept) <= sampling.top_k
        assert len(set(kept) ^ set(best.indices[:size].tolist())) <= 2


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.4])
def test_engine_and_learner_agree_on_each_token_whatever_else_is_in_the_batch(engine, folder, temperature):
    model = models.load(folder)
    truncations = [{"top_p": 0.9}, {"top_k": 20}, {"top_p": 0.9, "top_k": 20}, {"top_k": -1}]
    asked = [(context, training(temperature=temperature, **keys)) for keys in truncations for context in CONTEXTS]
    evaluation = [(CONTEXTS[1], Sampling(12, 0.0)), (CONTEXTS[1], Sampling(12, temperature, top_p=0.5))]
    outputs = generate(engine, asked + evaluation)
    assert [output.kept for output in outputs[-5:]] == [None] * 5
    for (context, sampling), output in zip(asked, outputs, strict=False):
        assert learners_gap(model, context, output, temperature) < TOLERANCE
        if output.kept:
            assert_sets_follow_the_definition(model, context, output, sampling)


def test_an_untrained_reply_is_drawn_alike_and_records_nothing(engine):
    sampling = training(top_p=0.9)
    (trained,), (untrained,) = (generate(engine, [(CONTEXTS[1], own)]) for own in (sampling, sampling.untrained()))
    assert trained.kept and untrained == dataclasses.replace(trained, kept=None)
    with pytest.raises(InfrastructureError, match="need a top_k"):
        generate(engine, [(CONTEXTS[1], dataclasses.replace(sampling, top_k=0))])


@pytest.mark.parametrize("keys", [{}, {"temperature": 1.4, "top_p": 0.9}, {"top_k": 5}])
def test_a_grammar_is_obeyed_and_the_learner_renormalises_as_the_engine_did(engine, folder, keys):
    model, renderer = models.load(folder), Renderer(ModelFiles(str(folder)))
    free = dataclasses.replace(training(**keys), max_new_tokens=60)
    grammar = renderer.grammars.grammar(ReplyForm(SCHEMA), None, "")
    asked = [(context, free.constrained(grammar)) for context in CONTEXTS * 2]
    *outputs, greedy, beside = generate(
        engine, [*asked, (CONTEXTS[1], Sampling(60, 0.0).constrained(grammar)), (CONTEXTS[1], free)]
    )
    for output in (*outputs, greedy):
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(renderer.reply_text(output.ids)), SCHEMA)
    for (context, _), output in zip(asked, outputs, strict=True):
        assert learners_gap(model, context, output, free.temperature) < TOLERANCE
        assert learners_gap(model, context, dataclasses.replace(output, kept=None), free.temperature) > 1
    assert len({tuple(output.ids) for output in outputs}) > 1 and not renderer.decode(beside.ids).startswith("{")


def test_a_grammar_goes_on_where_another_engine_left_it(engine, folder):
    renderer = Renderer(ModelFiles(str(folder)))
    sampling = Sampling(60).constrained(renderer.grammars.grammar(ReplyForm(SCHEMA), None, ""))
    begun = renderer.tokenizer.encode('{"n": 3', add_special_tokens=False)

    async def finish():
        request = Request("", CONTEXTS[1] + begun, sampling, 0, sampled=len(begun))
        return await EngineClient(Link(engine)).extend(Output(""), request)

    assert json.loads(renderer.reply_text(begun + asyncio.run(finish()).ids))["n"] == 300


def test_a_grammar_that_passes_its_limits_fails_its_own_request_and_no_other(engine, folder):
    grammars = Renderer(ModelFiles(str(folder))).grammars
    sound, too_long = (
        Sampling(60).constrained(grammars.grammar(ReplyForm(schema), None, ""))
        for schema in (SCHEMA, {"type": "array", "items": {"type": "integer"}, "maxItems": 100_000})
    )
    with pytest.raises(UnsupportedForm):
        generate(engine, [(CONTEXTS[1], too_long)])
    assert generate(engine, [(CONTEXTS[1], sound)])[0].finish_reason == "stop"


class Masks:
    def __init__(self, spec):
        from rl.engine.vllm_grammars import GrammarBackend

        self._backend = GrammarBackend(Grammars(spec.model), SimpleNamespace())

    def first(self, grammar):
        self._backend.constrain(SimpleNamespace(), Request("a", [1], Sampling(9, grammar=grammar), 0))
        masks = self._backend.allocate_token_bitmask(1)
        self._backend.compile_grammar(None, "a").fill_bitmask(masks, 0)
        return np.unpackbits(masks[0].numpy().view(np.uint8), bitorder="little")


@pytest.mark.long
@needs_vllm
def test_vllms_mask_is_as_wide_as_the_logits_where_the_tokenizer_has_more_tokens(tmp_path):
    """As Gemma 3 1B's has. On a GPU, vLLM copies the mask into a buffer of that width."""
    files = ModelFiles(str(models.save(tmp_path, vocab_size=128)))
    assert len(files.tokenizer()) > 128
    with in_process(Masks, EngineSpec(files, "vllm", 128, DEVICE)) as masks:
        mask = masks.first('start: "a"')
    assert len(mask) == 128 and files.tokenizer().decode(np.flatnonzero(mask)) == "a"


def test_a_request_that_streams_wakes_its_client_before_it_ends(engine):
    engine.submit("reader", [Request("streamed", CONTEXTS[0], Sampling(120, 0.0), 0, streams=True)])
    (first,) = engine.collect("reader", 60)
    engine.forget("reader")
    assert first.ids and not first.finish_reason


def test_a_set_stays_bounded_when_every_logit_ties(engine, folder, publisher):
    flat = models.load(folder)
    torch.nn.init.zeros_(flat.model.norm.weight)
    engine.update(publish(publisher, flat, 1))
    try:
        by_k, by_p = generate(engine, [(CONTEXTS[1], training(top_k=20)), (CONTEXTS[1], training(top_p=0.9))])
    finally:
        engine.update(publish(publisher, models.load(folder), 2))
    assert set(by_k.kept.sizes) == {20} and set(by_p.kept.sizes) == {int(0.9 * NUCLEUS_LIMIT) + 1}
    assert max(learners_gap(flat, CONTEXTS[1], output, 1.0) for output in (by_k, by_p)) < TOLERANCE


def test_a_reply_that_moves_to_another_engine_has_the_sets_of_both(engines, tiny):
    moved = test_failover.generate(engines, training(top_p=0.9, top_k=20), Route("a"), stall_after=5)
    assert len(moved.kept.sizes) == len(moved.ids) == 12
    assert learners_gap(models.load(tiny), prompt(6), moved, 1.0) < TOLERANCE


def test_ties_beyond_what_vllm_reports_still_leave_the_sampled_token_in_its_set(caplog):
    """As its kernel for GPUs could report a tie among 100 tokens."""
    reader = KeptSetReader(VOCABULARY)
    width = reader.add("request", training(top_k=2))
    ids = np.array([[99, *range(width)]])
    reported = SimpleNamespace(logprob_token_ids=ids, logprobs=np.full(ids.shape, np.log(0.01)))
    assert reader.read("request", reported).tolist() == [*range(width), 99]
    assert "probability of 0.34" in caplog.text
