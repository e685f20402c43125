"""Trees for recurrent layers, sinks, chunks and shared keys, against each model's own pass over single sequences."""

import itertools
import sys

import numpy as np
import pytest
import torch
from hypothesis import given

from rl.algorithms.credit import weigh
from rl.core.sequences import Path, Sequence
from rl.learner import trials
from rl.learner.fast_paths import FastPaths
from rl.learner.kernels import NO_WINDOW, Blocks, Flex
from rl.learner.mixers import Packed, Rows
from rl.learner.scorer import Scorer
from rl.learner.step import Division
from rl.learner.tree import build_tree
from tests.support import hybrids, models
from tests.support.helpers import (
    assert_same_gradients,
    call,
    plain_grpo_gradients,
    plain_logprobs,
    random_episodes,
    sequences_of,
    take_gradients,
)
from tests.unit.learner.test_step import gradients, token_lists

CPU = torch.device("cpu")


def scorer_of(family):
    scorer = Scorer(hybrids.build(family))
    scorer.choose_attention()
    return scorer


def assert_like_plain(scorer, family, budget=10_000):
    """Sequences pass every window and chunk, and the tree spans several blocks of attention."""
    plain, episodes = hybrids.build(family), random_episodes(0, groups=2, longest=70)
    sequences = weigh(sequences_of(plain, episodes, np.linspace(-1, 1, len(episodes))))
    with torch.no_grad():
        scored = scorer([path for sequence in sequences for path in sequence.paths])["logprobs"]
        expected = torch.cat([plain_logprobs(plain, calls) for calls in episodes])
    torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)
    assert_same_gradients(gradients(scorer, sequences, budget)[0], plain_grpo_gradients(plain, episodes, sequences))


QUICK = ["qwen3_5", "gemma4", "ministral3", "llama4", "gpt_oss", "nemotron_h", "falcon_h1", "jamba"]
OTHERS = [pytest.param(name, marks=pytest.mark.long) for name in models.RECENT | hybrids.HYBRIDS if name not in QUICK]


@pytest.mark.parametrize("family", [*QUICK, *OTHERS])
def test_a_tree_gives_the_models_own_log_probabilities_and_gradients(family):
    scorer = scorer_of(family)
    assert scorer.policy.shares_prefixes
    assert_like_plain(scorer, family)


@pytest.mark.parametrize("family", ["minimax", *(pytest.param(n, marks=pytest.mark.long) for n in ("mamba", "mamba2"))])
def test_other_recurrent_models_take_padded_rows_and_leak_nothing(family):
    scorer = scorer_of(family)
    assert not scorer.policy.shares_prefixes
    assert_like_plain(scorer, family)


def test_leaving_trees_gives_the_model_its_own_temperature_back():
    scorer = scorer_of("llama4")
    scorer.policy.use_trees(False)
    assert_like_plain(scorer, "llama4")


@pytest.mark.parametrize("family", ["lfm2", "gemma4"])
def test_a_recomputed_layer_sees_its_own_tree_and_not_the_latest(family):
    found = []
    for is_recomputed in (False, True):
        scorer = scorer_of(family)
        if is_recomputed:
            scorer.policy.checkpoint_activations()
        batches = [[path for calls in random_episodes(n, 1) for path in Sequence.of_calls(calls).paths] for n in (0, 1)]
        sum(scorer(paths)["logprobs"].sum() for paths in batches).backward()
        found.append(take_gradients(scorer.policy.model))
    assert_same_gradients(*found)


@given(token_lists)
def test_a_trees_paths_are_the_sequences_that_no_other_continues(rows):
    tree, inputs = build_tree([Path(np.array(row, np.int32), np.ones(1, int)) for row in rows]), [r[:-1] for r in rows]
    leaves = {tuple(row) for row in inputs if not any(other[: len(row)] == row != other for other in inputs)}
    assert sorted(tuple(tree.ids[path]) for path in tree.paths) == sorted(leaves)


def test_a_shared_prompt_does_not_stretch_the_budget_of_recurrent_layers():
    sequences = [Sequence.of_calls([call(range(99), [reply, 5])]) for reply in range(8)]
    assert [len(batch) for batch in Division(200).mine(sequences)] == [8]
    assert [len(batch) for batch in Division(200, has_mixers=True).mine(sequences)] == [2] * 4


@pytest.mark.parametrize("chunk", [100, 300])
def test_the_gpu_kernels_lists_of_blocks_cover_chunks(chunk):
    tree = build_tree([path for calls in random_episodes(0, longest=400) for path in Sequence.of_calls(calls).paths])
    count = -(-len(tree) // 128)
    tree = tree.padded(count * 128)
    mask, nodes = Flex(tree, NO_WINDOW, CPU, torch.float32, chunk).mask, np.arange(len(tree))
    chunks = tree.positions // chunk
    dense = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.ends) & (chunks == chunks[:, None])
    blocks = dense.reshape(count, 128, count, 128)
    for row in range(count):
        partial = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        full = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        assert blocks[row][:, full].all() and set(np.flatnonzero(blocks[row].any(axis=(0, 2)))) <= {*partial, *full}
    assert mask.full_kv_num_blocks.any() == (chunk > 128)


def test_attention_is_tried_for_each_size_of_head():
    results = trials.attention(models.build("gemma4").config, CPU, torch.float32, Blocks, True)
    assert {result.shape[-1] for result in results} == {32, 64}


def _spans(bounds):
    return [slice(*pair) for pair in itertools.pairwise(bounds.tolist())]


def _spans_of_indices(seq_idx):
    assert seq_idx.dtype == torch.int32 and len(seq_idx) == 1
    return _spans(torch.nn.functional.pad(seq_idx[0].bincount().cumsum(0), (1, 0)))


def _convolution(plain):
    def fused(x, *weights, seq_idx=None, **named):
        if seq_idx is None:
            return plain(x, *weights, **named)
        assert x.stride(1) == 1  # The kernel takes boundaries only with the channels last in memory.
        return torch.cat([plain(x[..., span], *weights, **named) for span in _spans_of_indices(seq_idx)], dim=2)

    return fused


def _delta_rule(plain):
    def fused(query, key, value, g, beta, cu_seqlens=None, **named):
        spans = [slice(None)] if cu_seqlens is None else _spans(cu_seqlens)
        parts = [plain(*(tensor[:, span] for tensor in (query, key, value, g, beta)), **named)[0] for span in spans]
        return torch.cat(parts, dim=1), None

    return fused


def _scan(plain):
    def fused(x, dt, a, b, c, seq_idx=None, **named):
        spans = [slice(None)] if seq_idx is None else _spans_of_indices(seq_idx)
        return torch.cat([plain(x[:, span], dt[:, span], a, b[:, span], c[:, span], **named) for span in spans], dim=1)

    return fused


KERNELS = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _scan,
}


def install(monkeypatch, scorer, kernels):
    """The fused kernels need a GPU, so these follow their arguments in plain torch, where transformers calls them."""
    source = sys.modules[type(scorer.policy.model).__module__]
    for name in kernels:
        if hasattr(source, name):
            monkeypatch.setattr(source, name, KERNELS[name](getattr(source, name)))


FUSED = ["qwen3_5", "nemotron_h", "lfm2"]
MORE_FUSED = [pytest.param(name, marks=pytest.mark.long) for name in hybrids.HYBRIDS if name not in (*FUSED, "jamba")]


@pytest.mark.parametrize("family", [*FUSED, *MORE_FUSED])
def test_kernels_that_take_boundaries_get_the_paths_end_to_end(monkeypatch, family):
    install(monkeypatch, scorer := scorer_of(family), KERNELS)
    paths = FastPaths(scorer, CPU)
    paths.mixers()
    assert not paths.warnings and scorer.policy.layout is Packed
    assert_like_plain(scorer, family)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("lfm2", []),
        ("qwen3_next", ["causal_conv1d_fn"]),
        ("qwen3_next", ["torch_chunk_gated_delta_rule"]),
        ("nemotron_h", ["causal_conv1d_fn"]),
        pytest.param("jamba", ["causal_conv1d_fn"], marks=pytest.mark.long),
    ],
)
def test_a_kernel_that_ignores_boundaries_leaves_the_paths_in_rows(monkeypatch, family, kernels, dtype):
    install(monkeypatch, scorer := scorer_of(family).to(dtype), kernels)
    paths = FastPaths(scorer, CPU)
    paths.mixers()
    assert scorer.policy.layout is Rows and "off by" in paths.warnings[0]
