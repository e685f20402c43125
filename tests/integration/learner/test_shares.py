"""Ranks that each hold only their own share of a batch give the gradient and the scores of the whole batch."""

import numpy as np
import pytest

from rl.learner.step import Share
from tests.integration.learner.test_zero import GRPO, batch
from tests.support.helpers import assert_same_gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.long), 3])
def test_uneven_shares_give_the_whole_batchs_gradient_and_scores(two, tiny, stage):
    """Under a budget of 30, the first share of three has nothing that must be split, and the second has."""
    sequences, expected = batch(tiny)
    two.start(tiny, zero_stage=stage)
    for cut in (3, 0):
        shares = [Share(sequences[:cut]), Share(sequences[cut:])]
        results = two.each(lambda rank, index, shares=shares: rank.gradients(shares[index], GRPO, 30))
        assert_same_gradients(results[0][0], expected)

    shares = [Share(sequences[:3]), Share(sequences[3:])]
    first, second = two.each(lambda rank, index: rank.score(shares[index], 1.0, False))
    for own, whole in zip(first + second, two.score(sequences, 1.0, False), strict=True):
        np.testing.assert_allclose(own["logprobs"], whole["logprobs"], atol=1e-4)
