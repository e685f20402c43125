"""What losses and advantages of one's own are given, and what becomes of their results."""

import numpy as np
import pytest
import torch

import rl
from rl.core.types import Rollout
from rl.learner.step import padded
from tests.support.batches import batch_of, stored_group
from tests.support.helpers import call


def two_episodes():
    """The first has an untrained call between two trained ones, and an update inside its first."""
    first, aside, second, lone = call([9], [1, 2, 3]), call([8], [7]), call([9, 1, 2, 3, 9], [4, 5]), call([9], [6])
    first.versions, aside.versions, second.versions, lone.versions = [2, 2, 3], [3], [4, 4], [5]
    aside.train = False
    task = rl.Task("t", [], {"answer": 7})
    played = [([first, aside, second], 1.0), ([lone], 0.0)]
    return [stored_group("t", [Rollout(rl.Episode(task, c), scores={"digits": rl.Score(r)}) for c, r in played])]


def seen_by_a_loss(*overrides, needs=(), entropy=None):
    seen = []

    @rl.loss(needs=needs)
    def spy(tokens):
        seen.append(tokens)
        return tokens.logprobs

    def score(sequences, reference):
        return [{"logprobs": np.full(len(sequence), -7.0 if reference else -1.0)} for sequence in sequences]

    batch = batch_of(two_episodes(), {"algorithm": {"loss": {"use": spy}}}, *overrides, step=5, score=score)
    outputs = {"logprobs": torch.zeros(6, requires_grad=True), "entropy": torch.ones(6)}
    batch.objective(padded(batch.updates[0], outputs))
    return seen[0], batch


def test_a_loss_sees_each_tokens_id_turn_version_and_staleness(project):
    tokens, batch = seen_by_a_loss()
    assert tokens.ids.tolist() == [[1, 2, 3, 4, 5], [6, 0, 0, 0, 0]]
    assert tokens.turns[0].tolist() == [0, 0, 0, 1, 1]
    assert tokens.versions[0].tolist() == [2, 2, 3, 4, 4] and tokens.staleness[0].tolist() == [3, 3, 2, 1, 1]
    assert tokens.entropy is tokens.reference_logprobs is None and not batch.objective.needs_entropy


def test_a_loss_gets_entropy_with_a_gradient_and_the_reference_if_it_asks(project):
    tokens, batch = seen_by_a_loss(needs=["entropy", "reference_logprobs"])
    assert batch.objective.needs_entropy and tokens.entropy[1].tolist() == [1, 0, 0, 0, 0]
    assert tokens.reference_logprobs[1].tolist() == [-7, 0, 0, 0, 0]


def with_advantage(function):
    return {"algorithm": {"advantage": {"use": rl.advantage(function)}}}


def test_an_advantage_sees_the_group_and_its_values_and_fields_reach_their_tokens(project):
    def own(group):
        assert group.task.data["answer"] == 7 and group.rewards.tolist() == [1, 0]
        assert [len(episode.calls) for episode in group.episodes] == [3, 1]
        return [
            {"advantages": torch.arange(5), "weight": group.scores[0]["digits"].value + 2},
            {"advantages": -1, "weight": [4]},
        ]

    tokens, batch = seen_by_a_loss(with_advantage(own))
    assert tokens.advantages.tolist() == [[0, 1, 2, 3, 4], [-1, 0, 0, 0, 0]]
    assert tokens.fields["weight"].tolist() == [[3] * 5, [4, 0, 0, 0, 0]]
    assert batch.updates[0][0].fields["weight"] == pytest.approx([1 / 6] * 5)  # Ours, of the same name.
    assert [episode["advantage"] for episode in batch.episodes] == [2, -1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0], "for a group of 2 episodes"),
        (torch.tensor(1.0), "for a group of 2 episodes"),
        ([torch.ones(4), 0], "5 trained tokens"),
        ([float("nan"), 0], "NaN or infinity"),
        ([None, 0], "returned None"),
        ([{"x": 1}, {"x": 1}], "must also have 'advantages'"),
        ([{"advantages": 1, "x": 1}, 0], "only some episodes the field 'x'"),
    ],
)
def test_a_wrong_result_of_an_advantage_is_explained(project, result, message):
    with pytest.raises(rl.UserError, match=message):
        seen_by_a_loss(with_advantage(lambda group: result))


def test_a_schedule_becomes_a_number_but_an_option_that_takes_a_dict_keeps_it(project):
    def own(tokens, *, scale=1.0, table: dict[str, float] | None = None):
        return scale * table["value"] * tokens.logprobs

    options = {"use": own, "scale": {"schedule": "linear", "value": 4}, "table": {"value": 10}}
    batch = batch_of(two_episodes(), {"algorithm": {"loss": options}}, step=1)
    outputs = {"logprobs": torch.ones(6, requires_grad=True), "entropy": torch.ones(6)}
    assert batch.objective(padded(batch.updates[0], outputs))[0].item() == pytest.approx(30)
