"""From graded groups to what the learner is sent."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

import rl
from rl.algorithms.advantages import standardised
from rl.config.load import load_recipe
from rl.core.types import Attempt, Draw, Group
from rl.orchestrator.rollouts import Harvest
from rl.stages.reinforcement import RolloutSource
from tests.helpers import call


def group(name, rewards, length=3):
    attempts = []
    for index, reward in enumerate(rewards):
        sampled = call([1, 2], [index + 3] * length)
        sampled.versions = [0] * length
        attempts.append(
            Attempt(
                rl.Episode(rl.Task(name, []), [sampled]),
                scores={"digits": rl.Score(reward, None if reward is not None else "down")},
            )
        )
    return Group(Draw("toy", name, 0), attempts)


def batch_of(groups, *overrides, step=0):
    rollouts = SimpleNamespace(
        harvest=lambda: Harvest(groups, [], []),
        oldest_step=lambda _: 0,
        scheduler=SimpleNamespace(running=0, ready=0),
    )
    return asyncio.run(RolloutSource(load_recipe("recipe.yaml", overrides), rollouts).take(step))


def fields(batch):
    return [{name: values.tolist() for name, values in s.fields.items()} for update in batch.updates for s in update]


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
