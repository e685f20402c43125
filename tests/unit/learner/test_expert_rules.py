"""What expert parallelism refuses before any weights load, and how its key is found from other names."""

import pytest
from pydantic import ValidationError

from rl.config.learner import LearnerConfig
from rl.core.errors import UserError
from rl.learner.parallel.expert import check_expert_parallel
from rl.weights.naming import skeleton
from tests.support import models


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {}, "has no experts that the learner can divide"),
        ("llama4", {}, "has no experts that the learner can divide"),
        ("qwen3_moe", {"expert_parallel": 3}, "3 does not divide the model's 8 experts.\nUse 1 or 2"),
        ("qwen3_moe", {"deepspeed": {"zero_optimization": {"reduce_scatter": False}}}, "reduce_scatter: DeepSpeed"),
    ],
)
def test_what_cannot_be_divided_is_refused(family, settings, message):
    config = LearnerConfig(**{"ranks": 6, "expert_parallel": 2} | settings)
    with pytest.raises(UserError, match=message):
        check_expert_parallel(skeleton(models.build(family).config), config)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"expert_model_parallel_size": 2}, "expert_parallel"),
        ({"context_parallel_size": 2}, "sequence_parallel"),
        ({"deepspeed": {"expert_parallel": {"enabled": True}}}, "expert_parallel"),
        ({"deepspeed": {"sequence_parallel_size": 2}}, "sequence_parallel"),
    ],
)
def test_the_names_of_other_systems_lead_to_our_keys(settings, key):
    with pytest.raises(ValidationError, match=f"(mean|set) learner.{key}"):
        LearnerConfig(**settings)
