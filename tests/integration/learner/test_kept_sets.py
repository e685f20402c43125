"""Kept sets on real DeepSpeed ranks."""

import pytest

from rl.core.sequences import Sequence
from tests.support import models
from tests.support.helpers import assert_same_gradients
from tests.unit.learner.test_kept_sets import (
    OBJECTIVE,
    TEMPERATURE,
    batch_and_gradient,
    masked_scores,
    truncated_episodes,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("settings", [{"sequence_parallel": 2}, {"zero_stage": 3}], ids=str)
def test_two_ranks_give_the_gradient_of_masked_logits_and_the_reference_is_masked_alike(two, tiny, settings):
    model, episodes = models.load(tiny), truncated_episodes()
    sequences, expected = batch_and_gradient(model, episodes)
    two.start(tiny, reference=True, **settings)
    for budget in (10_000, 1):
        assert_same_gradients(two.gradients(sequences, OBJECTIVE, budget)[0], expected)
    scored = two.score([Sequence.of_calls(calls) for calls in episodes], TEMPERATURE, True)
    for calls, outputs in zip(episodes, scored, strict=True):
        assert outputs["logprobs"] == pytest.approx(masked_scores(model, calls)[0].detach().numpy(), abs=1e-4)
