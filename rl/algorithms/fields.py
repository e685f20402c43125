"""Per-token fields that a learner rank derives from the model's outputs, so that they never pass through the driver.

The last two arguments of each function are a sequence, and the outputs for its targets.
"""

import numpy as np

from rl.algorithms.credit import advantages_of
from rl.core.groups import TokenSpan
from rl.core.plugins import Plugin
from rl.core.sequences import Sequence

Fields = dict[str, np.ndarray]


def logprobs_as(name: str, sequence: Sequence, outputs: Fields) -> Fields:
    return {name: outputs["logprobs"]}


def with_critic(
    advantage: Plugin, reward: float, spans: list[TokenSpan], sequence: Sequence, outputs: Fields
) -> Fields:
    """Only sampled tokens are steps. The reward comes with the last of them, and a span's with its own last."""
    rewards, values = np.zeros(len(sequence)), np.asarray(outputs["values"], np.float32)
    rewards[-1] = reward
    for span in spans:
        rewards[span.end - 1] += span.value
    advantages = advantages_of(advantage.build(), rewards, values).astype(np.float32)
    return {
        "old_logprobs": outputs["logprobs"],
        "old_values": values,
        "advantages": advantages,
        "returns": advantages + values,
    }


def teachers_lead(reward_weight: float, sequence: Sequence, outputs: Fields) -> Fields:
    """The negative mean of `lead` over samples estimates the KL from student to teacher."""
    lead = outputs["logprobs"] - sequence.fields["sampling_logprobs"]
    return {"lead": lead, "advantages": lead + reward_weight * sequence.fields["advantages"]}
