"""Routing replay, against plain transformers with the same experts forced."""

import copy

import numpy as np
import pytest
import torch

from rl.core.errors import UserError
from rl.core.sequences import Path, Sequence
from rl.learner.routing import without_routes
from rl.learner.scorer import Scorer
from rl.learner.tree import NO_ROUTE, build_tree, count_nodes
from rl.models.routers import Routers
from tests.support import mixtures, models

CPU, PROMPT = torch.device("cpu"), 6


def sampled_by(model):
    """Three replies of uneven length to one prompt, with the routes of that model."""
    random = np.random.default_rng(0)
    prompt = random.integers(models.VOCABULARY, size=PROMPT)
    rows = [np.append(prompt, random.integers(models.VOCABULARY, size=size)).astype(np.int32) for size in (9, 3, 14)]
    return [Path(ids, np.arange(PROMPT, len(ids)), mixtures.own_routes(model, ids)) for ids in rows]


def replaying(model, share=True):
    scorer = Scorer(copy.deepcopy(model))
    scorer.policy.replay.attach(scorer.policy.model)
    scorer.policy.use_trees(share)
    return scorer


def expected_logprobs(model, path):
    context, sampled = path.ids[:PROMPT].tolist(), path.ids[PROMPT:].tolist()
    if path.routes is None:
        return models.logprobs(model, context, sampled)
    return mixtures.forced_logprobs(model, context, sampled, path.routes)


@pytest.mark.parametrize(
    ("family", "share", "checkpointing"),
    [(family, True, False) for family in mixtures.GATE_WEIGHTS] + [("glm4_moe", True, True), ("mixtral", False, True)],
)
def test_the_gradient_is_that_of_the_engines_experts(family, share, checkpointing):
    model = models.build(family)
    paths = sampled_by(models.perturb(copy.deepcopy(model), 0, scale=0.01))
    paths += [sampled_by(models.build(family, seed=1))[0], Path(paths[1].ids, paths[1].targets)]
    scorer = replaying(model, share)
    if checkpointing:
        scorer.policy.checkpoint_activations()
    found, wanted = scorer(paths)["logprobs"], torch.cat([expected_logprobs(model, path) for path in paths])
    slopes = torch.randn(len(found))
    found.backward(slopes)
    wanted.backward(slopes)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    for (name, ours), plain in zip(scorer.policy.model.named_parameters(), model.parameters(), strict=True):
        assert (ours.grad - plain.grad).norm() < 1e-4 * plain.grad.norm(), name
    (unrouted,) = without_routes([Sequence(paths)])
    assert (scorer(unrouted.paths)["logprobs"] - found).abs().max() > 0.01


def test_it_counts_each_training_pass_once():
    model = models.build("qwen3_moe")
    scorer, paths = replaying(model), sampled_by(model)
    scorer.policy.checkpoint_activations()
    # No other choice depends on those of the last layer.
    paths[2].routes[-3:, -1] = (paths[2].routes[-3:, -1] + 1) % 8
    with torch.no_grad():
        scorer(paths)
    scorer([*paths, Path(paths[0].ids, paths[0].targets)])["logprobs"].sum().backward()
    assert scorer.policy.replay.take_counts(CPU) == {"routes": 2 * count_nodes(paths), "differing_routes": 3}
    assert scorer.policy.replay.take_counts(CPU) == {"routes": 0, "differing_routes": 0}


def test_paths_share_nodes_only_as_far_as_their_routes_agree():
    ids, routes = np.arange(9, dtype=np.int32), np.zeros((8, 3, 2), np.uint8)
    other = routes.copy()
    other[5, 2, 1] = 7
    paths = [Path(ids, np.array([8]), own) for own in (routes, other, routes.copy(), None)]
    tree = build_tree(paths)
    assert len(tree) == count_nodes(paths) == 8 + 3 + 8
    found = sorted(tree.routes[nodes].sum() for nodes in tree.paths)
    assert found == [NO_ROUTE * routes.size, 0, 7]
    assert (tree.padded(24).routes_of(slice(19, 24)) == NO_ROUTE).all()


@pytest.mark.parametrize("family", ["llama4", "gemma4_moe", "qwen3_5_moe"])
def test_other_families_record_and_replay_by_their_own_code(family):
    model, ids = models.build(family), np.arange(3, 20, dtype=np.int32)
    scorer, chosen = replaying(model, share=False), []
    routers = Routers.of(model.config)
    routers.intercept(model, lambda _, own: chosen.append(own) or own)
    wanted = models.logprobs(model, ids[:1].tolist(), ids[1:].tolist())
    routes = torch.stack(chosen, dim=1)[:-1].numpy()
    same, other = (
        scorer([Path(ids, np.arange(1, len(ids)), own)])["logprobs"] for own in (routes, (routes + 1) % routers.experts)
    )
    assert (same - wanted).abs().max() < 1e-4 and (other - wanted).abs().max() > 0.01


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("llama", {}, "llama has no experts"),
        ("phimoe", {}, "the routers of phimoe cannot be replayed"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "num_experts_per_tok": 2}, "outside the groups"),
    ],
)
def test_a_model_that_cannot_be_replayed_is_refused_by_name(kind, settings, cause):
    import transformers

    with pytest.raises(UserError, match=f"learner.replay_routing: .*{cause}"):
        Routers.of(transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **settings))
