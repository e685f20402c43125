"""From graded groups to what the learner is sent."""

import numpy as np
import pytest
import torch

import rl
from rl.algorithms.advantages import standardised
from rl.algorithms.credit import whiten
from rl.core.groups import TokenSpan
from rl.core.stored_sequences import StoredSequence, divide
from rl.core.types import Rollout
from tests.support.batches import batch_of, fields, loaded, stored_group
from tests.support.helpers import call, write


def group(name, rewards, length=3):
    rollouts = []
    for index, reward in enumerate(rewards):
        sampled = call([1, 2], [index + 3] * length)
        sampled.versions = [0] * length
        rollouts.append(
            Rollout(
                rl.Episode(rl.Task(name, []), [sampled]),
                scores={"digits": rl.Score(reward, None if reward is not None else "down")},
            )
        )
    return stored_group(name, rollouts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_rewards_give_exact_zeros(dtype):
    for count in (3, 7, 8):
        assert not standardised(torch.full((count,), 0.35, dtype=dtype)).any()
    assert not standardised(torch.tensor([0.1 + 0.2, 0.3], dtype=dtype)).any()


def test_grpo_divides_by_the_sample_deviation():
    assert standardised(torch.tensor([1.0, 0, 0, 0])).tolist() == pytest.approx([0.75 / 0.5001] + [-0.25 / 0.5001] * 3)


def test_an_episode_without_a_reward_is_left_out_of_baseline_and_denominator_and_counted(project):
    clean, holed = batch_of([group("a", [1, 0, 0])]), batch_of([group("a", [1, 0, 0, None, None])])
    assert fields(holed) == fields(clean)
    assert (holed.metrics["failed_episodes"], holed.metrics["episodes"]) == (2, 3)
    assert holed.metrics["reward"] == pytest.approx(1 / 3)
    assert [record["dropped"] for record in holed.episodes] == [None] * 3 + ["grader digits failed: down"] * 2


def test_tied_groups_are_not_sent_but_stay_in_the_denominator(project):
    batch = batch_of([group("a", [1, 0]), group("b", [0.35] * 2, length=7)])
    assert [sequence["weight"] for sequence in fields(batch)] == [pytest.approx([1 / 20] * 3)] * 2
    assert batch.metrics["tied_groups"] == 1


def test_a_batch_without_signal_has_nothing_to_train(project):
    assert fields(batch_of([group("a", [1, 1]), group("b", [0, None])])) == []


@pytest.mark.parametrize("override", ["algorithm.entropy=0.01", "algorithm.loss=own.py:likely"])
def test_tied_groups_are_sent_where_they_have_a_gradient(project, override):
    write(project / "own.py", "def likely(tokens): return -tokens.logprobs")
    assert len(fields(batch_of([group("a", [1, 0]), group("b", [1, 1])], override))) == 4


def test_each_epoch_trains_every_episode_once_in_minibatches_of_their_own_weight(project):
    groups = [group("a", [1, 0, 0.5, 0.2]), group("b", [0, 1, 0.1, 0.3], length=5)]
    batch = batch_of(groups, "algorithm.minibatches=2", "algorithm.epochs=3")
    assert [sum(s.fields["weight"].sum() for s in update) for update in batch.updates] == pytest.approx([1] * 6)
    for first in (0, 2, 4):
        assert len({s.paths[0].ids.tobytes() for update in batch.updates[first : first + 2] for s in update}) == 8


def test_dapo_penalises_the_last_tokens_before_the_limit(project):
    groups = [group(str(length), [1, 0], length) for length in (4, 6, 8)]
    batch = batch_of(groups, "algorithm.use=dapo", "algorithm.overlong.buffer=4")
    assert [record["reward"] for record in batch.episodes] == [1, 0, 0.5, -0.5, 0, -1]


def test_a_graders_weight_follows_its_schedule(project):
    weight = "envs.toy.graders.digits.weight={schedule: linear, value: 2}"
    assert [batch_of([group("a", [1, 1])], weight, step=step).metrics["reward"] for step in (0, 1, 3)] == [2, 1.5, 0.5]


def test_whitening_from_figures_equals_whitening_every_token():
    sequences = [
        StoredSequence(stored.episodes, index, rollout.tokens, rollout.cost, advantage=0.3 * index - 1)
        for stored in (group("a", [1, 0], length=9), group("b", [1, 0, 0]))
        for index, rollout in enumerate(stored.rollouts)
    ]
    sequences[0].gains = (TokenSpan(1, 5, 2.0), TokenSpan(3, 9, -0.7))
    before = np.concatenate([sequence.fields["advantages"] for sequence in loaded(sequences)])
    whiten(sequences)
    after = np.concatenate([sequence.fields["advantages"] for sequence in loaded(sequences)])
    np.testing.assert_allclose(after, (before - before.mean()) / (before.std() + 1e-4), atol=1e-6)


@pytest.mark.parametrize("replicas", [1, 3, 40])
def test_each_sequence_goes_to_one_replica_and_their_costs_are_level(replicas):
    costs = np.random.default_rng(0).integers(1, 100, 30)
    shares = divide([StoredSequence(None, 0, 1, cost) for cost in costs], replicas)
    assert len(shares) == replicas and np.concatenate([costs[share] for share in shares]).tolist() == costs.tolist()
    assert max(costs[share].sum() for share in shares) <= costs.sum() / replicas + costs.max()
