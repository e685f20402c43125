"""Ranks that share each micro-batch, against plain PyTorch and against one rank."""

import numpy as np
import pytest
import torch

from benchmarks.synthetic import random_groups
from benchmarks.timing import peak_allocated
from rl.algorithms.credit import weigh
from rl.algorithms.objective import Likelihood, PolicyObjective
from rl.core.errors import UserError
from rl.core.sequences import Path, Sequence
from rl.learner.fast_paths import FastPaths
from rl.learner.step import accumulate
from rl.learner.tree import count_nodes
from tests.integration.learner.test_zero import EPISODES, GRPO, STAGES, assert_gradients, batch
from tests.support import models
from tests.support.helpers import assert_same_gradients, plain_logprobs
from tests.support.ranks import DEVICE, Fitting
from tests.unit.learner.test_step import CLIPPED

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("stage", STAGES)
def test_the_gradient_is_that_of_plain_sequences(two, tiny, stage):
    """Trees of odd and even size, and with the last budget episodes that are split into their paths."""
    sequences, expected = batch(tiny)
    nodes = count_nodes(path for sequence in sequences for path in sequence.paths)
    two.start(tiny, zero_stage=stage, sequence_parallel=2)
    for budget in (nodes, nodes // 3, 1):
        assert_gradients(two, sequences, expected, budget)


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", {"num_key_value_heads": 1}, {"activation_checkpointing": True, "zero_stage": 3}),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}, {}),
        ("gemma2", {}, {}),  # A window and soft caps.
        ("gpt_oss", {}, {}),  # A sink for each head, and experts.
        ("llama4", {}, {}),  # Chunks, and a temperature that grows with the position.
        ("gemma4", {}, {}),  # Layers that reuse keys and values.
        ("deepseek_v3", {}, {}),  # Keys that are larger than the values.
    ],
    ids=str,
)
def test_so_it_is_for_each_kind_of_attention(two, tmp_path, family, changes, settings):
    folder = models.save(tmp_path, family, **changes)
    assert_gradients(two.start(folder, sequence_parallel=2, **settings), *batch(folder))


@pytest.mark.parametrize(
    ("length", "targets"), [(2, [1]), (40, [39]), (40, [1, 2, 3, 39])], ids=["one node", "one target", "lopsided"]
)
def test_a_rank_may_hold_no_trained_token(one, two, tiny, length, targets):
    sequences = weigh([Sequence([Path(np.arange(length, dtype=np.int32), np.array(targets))])])
    expected, _ = one.start(tiny).gradients(sequences, Likelihood())
    actual, _ = two.start(tiny, sequence_parallel=2, zero_stage=3).gradients(sequences, Likelihood())
    assert_same_gradients(actual, {name: torch.from_numpy(values) for name, values in expected.items()})


@pytest.mark.parametrize(
    ("objective", "settings"), [(Fitting(), {"critic": True}), (PolicyObjective(CLIPPED, entropy=0.5), {})]
)
def test_values_and_entropy_get_their_gradient_and_sums_count_once(one, two, tiny, objective, settings):
    sequences, _ = batch(tiny)
    one.start(tiny, **settings)
    two.start(tiny, sequence_parallel=2, **settings)
    rates = {"policy": 0.0, "critic": 0.01}  # A new critic's head is zero, and would pass no gradient on.
    places = [0, 3, 6]
    alone, _, recorded = one.update_and_record(sequences, objective, rates, places)
    results = two.each(lambda rank, _: rank.update_and_record(sequences, objective, rates, places))
    shared, _, (first_ranks, second_ranks) = zip(*results, strict=True)
    assert sorted(first_ranks) == places and not second_ranks
    for place in places:
        for name, values in recorded[place].items():
            assert first_ranks[place][name] == pytest.approx(values, abs=1e-4)
    for name in ("loss", "tokens", "nodes"):
        assert sum(sums.get(name, 0) for sums in shared) == pytest.approx(alone[name], rel=1e-4)
    expected, _ = one.gradients(sequences, objective)
    actual, _ = two.gradients(sequences, objective)
    assert_same_gradients(actual, {name: torch.from_numpy(values) for name, values in expected.items()}, 1e-3)


def test_the_reference_model_is_split_too(two, tiny):
    model, (sequences, _) = models.load(tiny), batch(tiny)
    scored = two.start(tiny, sequence_parallel=2, reference=True).score(sequences, 0.7, True)
    for calls, outputs in zip(EPISODES, scored, strict=True):
        assert outputs["logprobs"] == pytest.approx(plain_logprobs(model, calls, 0.7).detach().numpy(), abs=1e-4)


def peak_activations(rank, sequences):
    def backward():
        accumulate(rank.scorer, sequences, GRPO, rank.sharded.backward, rank._division)

    backward()  # Gradients are no activations, so they are allocated beforehand.
    return peak_allocated(backward, torch.device(DEVICE))


def test_peak_activations_fall_by_two_fifths(one, two, tmp_path):
    """The episode's first half is a prompt, so every trained token begins on the second rank."""
    folder = models.save(tmp_path, intermediate_size=512)
    episode = random_groups(1, 1, 500, 500, models.VOCABULARY)
    alone = one.start(folder, zero_stage=0).apply(peak_activations, episode)
    two.start(folder, zero_stage=0, sequence_parallel=2)
    assert max(two.each(lambda rank, _: rank.apply(peak_activations, episode))) < 0.6 * alone


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("lfm2", {}, "recurrent layers"),
        ("llama", {"num_attention_heads": 1, "num_key_value_heads": 1}, "1 attention heads"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused(two, tmp_path, family, changes, cause):
    with pytest.raises(UserError, match=rf"learner\.sequence_parallel: .*{cause}"):
        two.start(models.save(tmp_path, family, **changes), sequence_parallel=2)


def fuse_head_unless_second(rank):
    def compiler(function):
        if torch.distributed.get_rank() == 1:
            raise RuntimeError("no compiler on this node")
        return function

    paths = FastPaths(rank.scorer, torch.device(DEVICE))
    paths.head(compiler)
    return rank.scorer.head.is_fused, paths.warnings


def test_a_fast_path_that_fails_on_one_rank_is_used_by_neither(two, tiny):
    two.start(tiny, sequence_parallel=2)
    for is_fused, (warning,) in two.each(lambda rank, _: rank.apply(fuse_head_unless_second)):
        assert not is_fused and "no compiler on this node" in warning


@pytest.mark.long
@pytest.mark.parametrize(("stage", "size"), [(2, 2), (3, 2), (3, 4)])
def test_replicas_of_several_ranks(four, tiny, stage, size):
    """With the single episode, one of two replicas has nothing to do."""
    four.start(tiny, zero_stage=stage, sequence_parallel=size)
    assert_gradients(four, *batch(tiny), 60)
    assert_gradients(four, *batch(tiny, EPISODES[2:3], [1]))
