"""The training step against plain transformers on separate sequences. Needs no Ray, vLLM or DeepSpeed."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl.algorithms.credit import weigh, with_signal
from rl.algorithms.objective import PolicyObjective
from rl.core.plugins import Plugin
from rl.core.sequences import Path, Sequence
from rl.core.stored_sequences import StoredSequence
from rl.learner.attention import TreeAttention
from rl.learner.fast_paths import speed_up
from rl.learner.kernels import Flex
from rl.learner.packing import pack
from rl.learner.scorer import Scorer
from rl.learner.step import Division, accumulate
from rl.learner.token_recorder import TokenRecorder
from rl.learner.tree import build_tree, count_nodes
from tests import DEVICE
from tests.support import models
from tests.support.helpers import (
    assert_same_gradients,
    call,
    plain_grpo_gradients,
    plain_logprobs,
    random_episodes,
    sequences_of,
    take_gradients,
)

pytestmark = pytest.mark.gpu
CLIPPED = Plugin("loss", "rl.algorithms.losses:clipped")


def scorer_of(family):
    scorer = Scorer(models.build(family).train().to(DEVICE))
    scorer.choose_attention()
    assert not speed_up(scorer, torch.device(DEVICE), compiles=False).warnings
    return scorer


def gradients(scorer, sequences, budget=10_000, temperature=1.0, recorder=None):
    objective, division = PolicyObjective(CLIPPED, temperature), Division(budget, scorer.policy.shares_prefixes)
    sums = accumulate(scorer, sequences, objective, lambda loss, _: loss.backward(), division, recorder)
    return take_gradients(scorer.policy.model), sums


@pytest.mark.parametrize("family", [*models.FAMILIES, "gpt2"])
def test_tree_gradients_equal_those_of_plain_sequences(family):
    """Sequences are longer than Gemma's window, and the tree spans several blocks of attention."""
    plain, episodes = models.build(family).to(DEVICE), random_episodes(0, groups=4, longest=70)
    sequences = sequences_of(plain, episodes, np.linspace(-1, 1, len(episodes)), temperature=0.7)
    sequences = weigh(sequences)
    scorer = scorer_of(family)
    scorer.head.chunk_logits = 50 * models.VOCABULARY
    actual, sums = gradients(scorer, sequences, temperature=0.7)
    assert_same_gradients(actual, plain_grpo_gradients(plain, episodes, sequences, 0.7))
    assert 0 < sums["clipped"] < sums["tokens"]
    assert scorer.policy.shares_prefixes


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3", "gpt2"])
@torch.no_grad()
def test_a_sequence_scores_the_same_alone_packed_and_in_a_tree(family):
    scorer, episodes = scorer_of(family), random_episodes(1)
    paths = [Sequence.of_calls(calls).paths for calls in episodes]
    expected = plain_logprobs(models.build(family).to(DEVICE), episodes[-1], 1.4)
    stranger = Sequence.of_calls([call([9, 8, 7], [6, 5])]).paths
    for others in ([], stranger, [path for group in paths[:-1] for path in group]):
        scored = scorer(others + paths[-1], 1.4)["logprobs"][-len(expected) :]
        torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dropout_is_off(family):
    scorer, paths = scorer_of(family), Sequence.of_calls(random_episodes(2)[2]).paths
    assert torch.equal(scorer(paths)["logprobs"], scorer(paths)["logprobs"])


def test_neither_splitting_nor_skipping_tied_groups_changes_the_gradient():
    plain, episodes = models.build().to(DEVICE), random_episodes(3)
    advantages = [1, -1, 0.5, -0.5] + [0] * 4 + [2, -1, -1, 0]
    sequences = weigh(sequences_of(plain, episodes, advantages))
    stored = [StoredSequence(None, index, 1, 1, advantage) for index, advantage in enumerate(advantages)]
    kept = [sequences[sequence.index] for sequence in with_signal(stored)]
    expected, scorer = plain_grpo_gradients(plain, episodes, sequences), scorer_of("llama")
    assert len(kept) == 7
    for budget in (10_000, 100, 1):
        assert_same_gradients(gradients(scorer, sequences, budget)[0], expected)
        assert_same_gradients(gradients(scorer, kept, budget)[0], expected)


@pytest.mark.parametrize("budget", [60, 1])
def test_recording_gives_each_tokens_own_figures_and_changes_neither_the_passes_nor_the_gradient(budget):
    """The last budget also splits the episodes that have two paths."""
    plain, episodes, scorer = models.build().to(DEVICE), random_episodes(3, groups=2), scorer_of("llama")
    sequences = weigh(sequences_of(plain, episodes, np.linspace(-1, 1, len(episodes)), temperature=0.7))
    wanted, passes = [1, 2, 3, 7], []
    recorder = TokenRecorder({index: sequences[index] for index in wanted})
    scorer.register_forward_hook(lambda *_: passes.append(None))
    expected, _ = gradients(scorer, sequences, budget, 0.7)
    plain_passes = len(passes)
    actual, _ = gradients(scorer, sequences, budget, 0.7, recorder)
    assert_same_gradients(actual, expected, 1e-6)
    assert len(passes) == 2 * plain_passes

    recorded = recorder.read()
    assert sorted(recorded) == wanted
    for index, metrics in recorded.items():
        assert metrics["advantages"].tolist() == sequences[index].fields["advantages"].tolist()
        assert metrics["logprobs"] == pytest.approx(plain_logprobs(plain, episodes[index], 0.7).tolist(), abs=1e-4)
        assert metrics["entropy"] == pytest.approx(scorer(sequences[index].paths, 0.7)["entropy"].tolist(), abs=1e-4)


def test_a_sampled_eos_that_is_also_the_pad_token_gets_gradient():
    scorer, sequence = scorer_of("qwen2"), Sequence.of_calls([call([5, 6], [models.EOS], [-6.0])])
    sequence.fill("advantages", -1.0)
    sequence.fill("sampling_logprobs", scorer(sequence.paths)["logprobs"].item())
    head = gradients(scorer, weigh([sequence]))[0]["lm_head.weight"]
    assert head.norm(dim=1).argmax() == models.EOS


def test_only_sampled_tokens_are_targets_and_a_continued_call_shares_its_path():
    calls = [call([1, 2], [3, 4]), call([1, 2, 3, 4, 5], [6]), call([1, 2, 9], [7])]
    paths = Sequence.of_calls(calls).paths
    assert [(path.ids.tolist(), path.targets.tolist()) for path in paths] == [
        ([1, 2, 3, 4, 5, 6], [2, 3, 5]),
        ([1, 2, 9, 7], [3]),
    ]
    assert len(build_tree(paths)) == 6


token_lists = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=2, max_size=8), min_size=1, max_size=12)


@given(token_lists)
def test_each_distinct_prefix_is_one_node_that_sees_exactly_its_ancestors(rows):
    paths = [Path(np.array(row, np.int32), np.arange(1, len(row))) for row in rows]
    tree = build_tree(paths)
    prefixes = [row[:end] for row in rows for end in range(1, len(row))]
    assert len(tree) == len(set(map(tuple, prefixes)))
    for prefix, node in zip(prefixes, tree.predictors, strict=True):
        seen = [j for j in range(len(tree)) if j <= node < tree.ends[j]]
        assert (tree.ids[seen].tolist(), tree.positions[seen].tolist()) == (prefix, list(range(len(prefix))))


@given(token_lists, st.integers(1, 20), st.integers(1, 4))
def test_packing_keeps_the_budget_and_gives_ranks_equal_counts(rows, budget, ranks):
    sequences = [Sequence.of_calls([call(row[:1], row[1:])]) for row in rows]
    packed = pack(sequences, budget, ranks)
    assert len(packed) == ranks and len({len(batches) for batches in packed}) == 1
    batches = [batch for batches in packed for batch in batches]
    assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
    assert all(len(batch) <= 1 or count_nodes(sequences[i].paths[0] for i in batch) <= budget for batch in batches)


@pytest.mark.parametrize("window", [40, 300, 1 << 30])
def test_the_gpu_kernels_lists_of_blocks_cover_the_dense_mask(window):
    paths = [path for calls in random_episodes(0, longest=400) for path in Sequence.of_calls(calls).paths]
    tree = TreeAttention(build_tree(paths), torch.device("cpu"), Flex)
    mask = Flex(tree.tree, window, torch.device("cpu"), torch.float32).mask
    nodes, count = torch.arange(len(tree.ids)), len(tree.ids) // 128
    dense = mask.mask_mod(0, 0, nodes[:, None], nodes).view(count, 128, count, 128).transpose(1, 2).flatten(2)
    for row in range(count):
        partial = set(mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist())
        full = set(mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist())
        assert dense[row, sorted(full)].all() and not partial & full
        assert set(dense[row].any(dim=1).nonzero().flatten().tolist()) <= partial | full
    assert mask.sparsity() > 60 and (window == 40 or mask.full_kv_num_blocks.any())
