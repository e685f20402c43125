"""Experts divided among real DeepSpeed ranks, against plain PyTorch."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rl.algorithms.credit import weigh
from rl.core.sequences import Sequence
from rl.learner.experts import group_products
from rl.learner.parallel.expert import group_of
from rl.models.experts import stacked_experts
from rl.weights.naming import layout_of
from tests.integration.learner.test_zero import ADVANTAGES, EPISODES, GRPO, assert_gradients, batch, trained
from tests.support import models
from tests.support.helpers import assert_same_gradients, plain_logprobs, sequences_of
from tests.support.ranks import Poisoned

pytestmark = pytest.mark.gpu
long = pytest.mark.long
STAGES = [pytest.param(0, marks=long), pytest.param(1, marks=long), 2, 3]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """In its first layer no token goes to the last four experts, and so none to the second of two ranks."""
    folder = models.save(tmp_path_factory.mktemp("mixture"), "qwen3_moe")
    model = models.load(folder)
    router = model.model.layers[0].mlp.gate.weight.data
    router[2:4], router[4:] = -router[:2], 0  # Two of the first four scores are then positive.
    model.save_pretrained(folder)
    return folder


def experts_held(rank):
    """In the policy and in the reference model."""
    scorers = (rank.scorer, rank._reference)
    return {getattr(p, "ds_shape", p.shape)[0] for scorer in scorers for p in scorer.parameters() if group_of(p)}


def published(rank):
    return {name: tensor.cpu().numpy().copy() for name, tensor in rank._tensors()}


def experts_alive_after_a_forward_pass(rank, sequences):
    """For each layer, whether the memory that its experts were gathered into is still there."""
    gathered, alive = [], []
    for experts in stacked_experts(rank._model).values():
        experts.register_forward_pre_hook(
            lambda module, _: gathered.append(StorageWeakRef(module.down_proj.untyped_storage()))
        )
    backward = rank.sharded.backward

    def look_first(*arguments):
        alive.extend(not storage.expired() for storage in gathered)
        backward(*arguments)

    rank.sharded.backward = look_first
    rank.gradients(sequences, GRPO)
    return alive


def loop_over_experts(rank):
    group_products(rank._model, False)


@long
def test_zero_3_bears_a_loop_over_experts_that_is_longer_on_one_rank(two, tmp_path):
    folder = models.save(tmp_path, "glm4_moe")
    two.start(folder, zero_stage=3).apply(loop_over_experts)
    for _ in range(2):  # DeepSpeed compares the ranks' calls at the next pass.
        assert_gradients(two, *batch(folder, EPISODES[2:3], [1]))


def test_zero_3_frees_a_layers_experts_until_the_backward_pass(two, mixture):
    spec = two.spec(mixture, zero_stage=3)
    spec.config.deepspeed["zero_optimization"]["stage3_max_reuse_distance"] = 0  # Or it keeps a model this small.
    two.build(spec)
    alive = two.apply(experts_alive_after_a_forward_pass, batch(mixture)[0])
    assert len(alive) > 1 and not any(alive)


@pytest.mark.parametrize("stage", STAGES)
def test_two_ranks_give_the_gradient_of_one(two, mixture, stage):
    """With trees of uneven lengths, in one micro-batch and in many, and then with a rank that has no work."""
    sequences, expected = batch(mixture)
    unused = expected["model.layers.0.mlp.experts.down_proj"].flatten(1).any(dim=1).logical_not()
    assert unused.tolist() == [False] * 4 + [True] * 4
    warnings = two.build(two.spec(mixture, zero_stage=stage, expert_parallel=2))
    assert warnings == []  # So trees and grouped products are in use.
    assert_gradients(two, sequences, expected)
    assert_gradients(two, sequences, expected, 60)
    assert_gradients(two, *batch(mixture, EPISODES[2:3], [1]))


@long
@pytest.mark.parametrize(
    "settings",
    [
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "zero_stage": 3},
        {"offload": "optimizer"},
        {"offload": "all"},
        {"deepspeed": {"zero_optimization": {"reduce_bucket_size": 1000}}},
        {"sequence_parallel": 2},
        {"sequence_parallel": 2, "zero_stage": 3, "activation_checkpointing": True},
    ],
    ids=str,
)
def test_it_combines_with_the_other_ways_to_save_memory(two, mixture, settings):
    assert_gradients(two.start(mixture, expert_parallel=2, **settings), *batch(mixture), 100)


@long
@pytest.mark.parametrize(
    "settings",
    [{"zero_stage": stage} for stage in range(4)]
    + [{"offload": "optimizer"}, {"sequence_parallel": 2}, {"expert_parallel": 4, "sequence_parallel": 2}],
    ids=str,
)
def test_four_ranks_with_two_copies_of_each_expert_or_one(four, mixture, settings):
    assert_gradients(four.start(mixture, **{"expert_parallel": 2} | settings), *batch(mixture), 100)


@long
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe", "gpt_oss", "deepseek_v3", "glm4_moe"])
@pytest.mark.parametrize("stage", [2, 3])
def test_other_families(two, tmp_path, family, stage):
    folder = models.save(tmp_path, family)
    assert_gradients(two.start(folder, expert_parallel=2, zero_stage=stage), *batch(folder), 100)


@long
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize(
    "settings",
    [{"lora": True}, {"lora": {"experts": True}}, {"dtype": "bfloat16"}, {"critic": True, "critic_model": True}],
    ids=str,
)
def test_adapters_critics_and_bfloat16_give_what_undivided_experts_give(two, mixture, settings, stage):
    settings = settings | {"critic_model": settings.get("critic_model") and mixture, "zero_stage": stage}
    sequences, results = weigh(sequences_of(models.load(mixture), EPISODES, ADVANTAGES)), []
    for size in (1, 2):
        two.start(mixture, expert_parallel=size, **settings).perturb("lora_B")
        results.append(two.gradients(sequences, GRPO, 100))
    (expected, expected_norm), (actual, norm) = results
    tolerance = 0.1 if "dtype" in settings else 1e-4
    assert_same_gradients(actual, {name: torch.from_numpy(g) for name, g in expected.items()}, tolerance)
    assert norm == pytest.approx(expected_norm, rel=tolerance)


@pytest.mark.parametrize("stage", [0, *(pytest.param(stage, marks=long) for stage in (1, 2, 3))])
def test_clipping_goes_by_the_norm_over_all_experts(two, mixture, stage):
    """Adam's first moment after one update is a tenth of the gradient that it was given."""
    sequences, expected = batch(mixture)
    norm = float(torch.cat([gradient.flatten() for gradient in expected.values()]).norm())
    two.start(mixture, expert_parallel=2, zero_stage=stage, max_grad_norm=norm / 4)
    norms = two.each(lambda rank, _: rank.update(sequences, GRPO, {"policy": 1e-3})[1])
    assert norms == pytest.approx([norm] * 2, rel=1e-3)
    assert_same_gradients(two.masters("exp_avg"), {name: g / 40 for name, g in expected.items()}, 1e-3)


@long
@pytest.mark.parametrize("stage", range(4))
def test_a_gradient_that_is_not_finite_is_skipped_by_all(two, mixture, stage):
    before = two.start(mixture, expert_parallel=2, zero_stage=stage).masters()
    sequences = weigh([Sequence.of_calls(calls) for calls in EPISODES])
    assert not np.isfinite(two.each(lambda rank, _: rank.update(sequences, Poisoned(), {"policy": 1e-3})[1])).any()
    np.testing.assert_equal(two.masters(), before)


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=long)])
def test_engines_exports_and_the_reference_get_all_experts(two, mixture, tmp_path, stage):
    first, sequences = models.load(mixture), [Sequence.of_calls(calls) for calls in EPISODES]
    two.start(mixture, expert_parallel=2, zero_stage=stage, reference=True)
    assert two.apply(experts_held) == {4}
    weights = trained(two, 1, 1e-2)

    assert two.manifest(1).layout == layout_of(first, torch.float32)
    np.testing.assert_equal(two.each(lambda rank, _: rank.apply(published)), [weights] * 2)
    two.export(tmp_path)
    exported = models.load(tmp_path)
    np.testing.assert_equal({name: p.detach().cpu().numpy() for name, p in exported.named_parameters()}, weights)
    for model, is_reference in ((first, True), (exported, False)):
        expected = plain_logprobs(model, EPISODES[3]).tolist()
        assert two.score(sequences, 1.0, is_reference)[3]["logprobs"] == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(*two.each(lambda rank, _: rank.repeat(sequences)), atol=1e-5)


@long
@pytest.mark.parametrize("settings", [{}, {"zero_stage": 3, "activation_checkpointing": True, "sequence_parallel": 2}])
def test_replayed_routes_reach_the_experts_of_another_rank(one, two, mixture, settings):
    sequences, _ = batch(mixture)
    for sequence in sequences:
        for index, path in enumerate(sequence.paths):
            routes = (path.ids[:-1, None, None] + np.array([[0, 3], [1, 5]])) % 8
            sequence.paths[index] = dataclasses.replace(path, routes=routes.astype(np.int16))
    expected, _ = one.start(mixture, replay_routing=True).gradients(sequences, GRPO)
    assert expected["model.layers.0.mlp.experts.down_proj"][4:].any()
    two.start(mixture, expert_parallel=2, replay_routing=True, **settings)
    assert_gradients(two, sequences, {name: torch.from_numpy(gradient) for name, gradient in expected.items()}, 100)
