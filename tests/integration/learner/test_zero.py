"""The learner on real DeepSpeed ranks, against plain PyTorch."""

import numpy as np
import pytest
import torch

from rl.algorithms.credit import weigh
from rl.algorithms.objective import Likelihood, PolicyObjective
from rl.config.algorithm import CriticConfig
from rl.core.sequences import Sequence
from rl.learner.tree import count_nodes
from tests.support import models, papers
from tests.support.batches import batch_of
from tests.support.helpers import (
    assert_same_gradients,
    plain_grpo_gradients,
    plain_logprobs,
    random_episodes,
    sequences_of,
)
from tests.support.ranks import Fitting, Poisoned
from tests.unit.algorithms.test_algorithms import as_groups
from tests.unit.learner.test_step import CLIPPED

pytestmark = pytest.mark.gpu
GRPO, STAGES = PolicyObjective(CLIPPED), [0, 1, 2, 3]
EPISODES = random_episodes(4)
ADVANTAGES = np.linspace(-1, 1, len(EPISODES))


def batch(folder, episodes=EPISODES, advantages=ADVANTAGES):
    model = models.load(folder)
    sequences = weigh(sequences_of(model, episodes, advantages))
    return sequences, plain_grpo_gradients(model, episodes, sequences)


def assert_gradients(ranks, sequences, expected, *division, tolerance=1e-4):
    actual, norm = ranks.gradients(sequences, GRPO, *division)
    assert_same_gradients(actual, expected, tolerance)
    assert norm == pytest.approx(float(torch.cat([g.flatten() for g in expected.values()]).norm()), rel=10 * tolerance)


@pytest.mark.parametrize("stage", STAGES)
def test_the_gradient_does_not_depend_on_the_split(ranks, tiny, stage):
    """The last budget also splits the episodes that have two paths."""
    sequences, expected = batch(tiny)
    nodes = count_nodes(path for sequence in sequences for path in sequence.paths)
    ranks.start(tiny, zero_stage=stage)
    for budget in (nodes, nodes * 2 // 3, nodes // 3, 1):
        assert_gradients(ranks, sequences, expected, budget)


@pytest.mark.parametrize("stage", STAGES)
def test_signal_in_only_the_first_micro_batch_is_kept(two, tiny, stage):
    episodes = sorted(([e[0]] for e in EPISODES), key=lambda e: Sequence.of_calls(e).paths[0].ids[:-1].tobytes())
    assert_gradients(two.start(tiny, zero_stage=stage), *batch(tiny, episodes, [1] + [0] * 11), 1)


@pytest.mark.parametrize("stage", STAGES)
def test_a_rank_with_nothing_to_do_neither_hangs_nor_changes_the_gradient(two, tiny, stage):
    assert_gradients(two.start(tiny, zero_stage=stage), *batch(tiny, EPISODES[2:3], [1]))


def test_zero_3_with_unequal_logit_chunks_and_active_experts(two, tmp_path):
    folder = models.save(tmp_path, "qwen3_moe")
    two.start(folder, zero_stage=3)
    for episodes in (EPISODES[2:3], EPISODES[:3]):
        assert_gradients(two, *batch(folder, episodes, [1, -1, 2][: len(episodes)]), 30, 3 * models.VOCABULARY)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "zero_stage": 3},
        {"offload": "optimizer"},
        {"offload": "all"},
        {"deepspeed": {"zero_optimization": {"reduce_bucket_size": 1000}}, "zero_stage": 2},
    ],
    ids=str,
)
def test_options_that_save_memory_leave_the_gradient_alone(ranks, tiny, settings):
    assert_gradients(ranks.start(tiny, **settings), *batch(tiny), 100)


def trained(ranks, updates, rate, first=0):
    for seed in range(first, first + updates):
        ranks.update(
            weigh([Sequence.of_calls(c) for c in random_episodes(seed, 1)]), Fitting(), {"policy": rate, "critic": rate}
        )
    return ranks.masters()


@pytest.mark.parametrize("stage", STAGES)
def test_bfloat16_master_weights_move_as_in_float32_at_a_small_rate(ranks, tmp_path, stage):
    models.load(models.save(tmp_path)).bfloat16().save_pretrained(tmp_path)
    moves = []
    for dtype in ("float32", "bfloat16"):
        start = ranks.start(tmp_path, dtype=dtype, zero_stage=stage).masters()
        end = trained(ranks, 3, 1e-6)
        moves.append(np.concatenate([(end[name] - start[name]).ravel() for name in start]))
    assert np.abs(moves[0]).mean() > 1e-6
    assert np.linalg.norm(moves[1] - moves[0]) < 0.15 * np.linalg.norm(moves[0])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"zero_stage": 3}, {"zero_stage": 0}),
        ({"zero_stage": 0}, {"zero_stage": 3}),
        ({"dtype": "bfloat16", "zero_stage": 2}, {"dtype": "bfloat16", "zero_stage": 2}),
        ({"lora": True}, {"lora": True}),
        ({"critic": True}, {"critic": True, "zero_stage": 3}),
        ({"offload": "optimizer"}, {"offload": "all"}),
    ],
    ids=str,
)
def test_three_and_three_updates_equal_six(ranks, one, tiny, tmp_path, before, after):
    """The checkpoint is of one rank, and is read by one or two."""
    start = one.start(tiny, **before).masters()
    trained(one, 3, 1e-3)
    one.save(tmp_path)
    unbroken = trained(one, 3, 1e-3, first=3)
    ranks.start(tiny, **after).load(tmp_path)
    resumed = trained(ranks, 3, 1e-3, first=3)
    error, move = (sum(np.abs(other[name] - unbroken[name]).sum() for name in start) for other in (resumed, start))
    assert error < move * (0.02 if "dtype" in before else 1e-3)


def test_under_zero_3_no_rank_holds_the_whole_model(two, tiny, tmp_path):
    two.start(tiny, zero_stage=3)
    assert 0 < two.most_held("publish") < 0.3
    trained(two, 1, 0.0)
    assert two.most_held("save", tmp_path / "checkpoint") < 0.3
    assert two.most_held("export", tmp_path / "model") < 0.3
    torch.testing.assert_close(models.load(tmp_path / "model").state_dict(), models.load(tiny).state_dict())


@pytest.mark.parametrize("settings", [{}, {"zero_stage": 3}, {"lora": True}, {"lora": True, "zero_stage": 3}], ids=str)
def test_the_reference_stays_the_first_model_and_lora_needs_no_copy(ranks, tiny, settings):
    sequences = [Sequence.of_calls(calls) for calls in EPISODES]
    expected = plain_logprobs(models.load(tiny), EPISODES[3]).detach().numpy()
    ranks.start(tiny, reference=True, **settings)
    assert ranks.score(sequences, 1.0, False)[3]["logprobs"] == pytest.approx(expected, abs=1e-4)
    for first in (0, 1):
        before = ranks.masters()
        after = trained(ranks, 1, 1e-2, first)
        assert ranks.score(sequences, 1.0, True)[3]["logprobs"] == pytest.approx(expected, abs=1e-4)
    assert all((before[name] != after[name]).any() for name in before)
    assert ranks.score(sequences, 1.0, False)[3]["logprobs"] != pytest.approx(expected, abs=1e-2)
    assert ranks.has_own_reference() == ("lora" not in settings)


def test_lora_leaves_a_bfloat16_base_bit_identical_after_100_updates(ranks, tiny, tmp_path):
    base = ranks.start(tiny, dtype="bfloat16", lora={"rank": 4, "export": "merged"}).frozen_bits()
    sequences = weigh([Sequence.of_calls(calls) for calls in EPISODES[:2]])
    for update in range(100):
        ranks.update(sequences, Likelihood(), {"policy": 1e-3})
        manifest = ranks.manifest(update)
    ranks.export(tmp_path)
    assert ranks.frozen_bits() == base
    assert all(".lora_" in slot.name for slot in manifest.layout.slots)
    assert plain_logprobs(models.load(tmp_path), EPISODES[0]).mean() > -1


@pytest.mark.parametrize("export", ["adapter", "merged"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_exported_adapter_or_merged_model_is_the_trained_policy(ranks, tmp_path, family, export):
    import peft

    base = models.save(tmp_path / "base", family)
    trained(ranks.start(base, zero_stage=3, lora={"rank": 4, "export": export}), 2, 1e-2)
    ranks.export(tmp_path / "out")
    merged = export == "merged"
    model = (
        models.load(tmp_path / "out") if merged else peft.PeftModel.from_pretrained(models.load(base), tmp_path / "out")
    )
    expected = ranks.score([Sequence.of_calls(EPISODES[3])], 1.0, False)[0]["logprobs"]
    assert plain_logprobs(model.cpu(), EPISODES[3]).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("own", "stage"), [(False, 0), (True, 2), (True, 3)])
def test_a_critic_learns_the_returns_and_the_policy_stays_while_it_warms_up(ranks, tiny, own, stage):
    ranks.start(tiny, critic=True, critic_model=tiny if own else None, zero_stage=stage)
    sequences = weigh(sequences_of(models.load(tiny), EPISODES, ADVANTAGES))
    objective = PolicyObjective(CLIPPED, critic=CriticConfig(clip=10), critic_only=True)
    for sequence in sequences:
        sequence.fill("old_values", 0.0)
        sequence.fill("returns", 1.0)
    before = ranks.masters()
    losses = [ranks.update(sequences, objective, {"critic": 3e-3})[0]["value_loss"] for _ in range(12)]
    moved = {name for name, weights in ranks.masters().items() if (weights != before[name]).any()}
    assert losses[-1] < losses[0] / 2
    assert all(name.startswith("critic.") for name in moved) and (len(moved) > 2) == own


def test_ppo_on_two_ranks_gives_tool_output_neither_loss_nor_a_step(two, tiny, project):
    """Against GAE and the loss written out over each episode's sampled tokens, with a critic that is still zero."""
    episodes, model = EPISODES[2::4], models.load(tiny)
    for sampled in (c for calls in episodes for c in calls):
        sampled.logprobs = plain_logprobs(model, [sampled]).tolist()

    def score(sequences, reference):
        return two.score(list(sequences), 1.0, reference)

    two.start(tiny, critic=True, zero_stage=3)
    groups, settings = (
        as_groups([[(1.0, calls)] for calls in episodes]),
        "{use: ppo, whiten: false, advantage: {lam: 0.8}}",
    )
    step = batch_of(groups, f"algorithm={settings}", score=score)
    actual, _ = two.gradients(list(step.updates[0]), step.objective, 40)
    advantages = [papers.gae(1, [0] * sum(len(c.sampled_ids) for c in calls), 1, 0.8) for calls in episodes]
    expected = plain_grpo_gradients(model, episodes, sequences_of(model, episodes, advantages, noise=0))
    assert_same_gradients({name: actual[name] for name in expected}, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_by_all_without_a_trace(two, tiny, stage, dtype):
    expected = trained(two.start(tiny, zero_stage=stage, dtype=dtype), 2, 1e-3)
    trained(two.start(tiny, zero_stage=stage, dtype=dtype), 1, 1e-3)
    sequences = weigh([Sequence.of_calls(calls) for calls in EPISODES])
    norms = two.each(lambda rank, _: rank.update(sequences, Poisoned(), {"policy": 1e-3})[1])
    assert not np.isfinite(norms).any()
    assert all((weights == expected[name]).all() for name, weights in trained(two, 1, 1e-3, first=1).items())
