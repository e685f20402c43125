"""The recipe's keys for the RL algorithm. docs/algorithms.md describes them."""

from typing import Annotated, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from rl.config.env import EnvConfig
from rl.config.scheduled import ScheduledUse
from rl.config.section import BadKey, NonNegativeSchedule, PositiveOrSchedule, Schedule, Section, Switch, Use
from rl.core.api import needs_of


class AdvantageConfig(Use):
    """An advantage estimator, with its options."""

    kind = "advantage"


class LossConfig(ScheduledUse):
    """A policy loss, with its options. Any of them that is a number can be a schedule."""

    kind = "loss"


class CorrectionConfig(ScheduledUse):
    """An importance-sampling correction, with its options. Any of them that is a number can be a schedule."""

    kind = "correction"


class CriticConfig(Section):
    """The value function of PPO."""

    model: str | None = None
    """A separate model with the policy's vocabulary, which is trained in full, also under LoRA. By default the critic
    is a value head on the policy's layers.
    """
    lr: NonNegativeSchedule | None = None
    """The learning rate of the value head, and of the critic's own model. By default, `learner.lr`."""
    clip: PositiveOrSchedule = 0.2
    """The clip range around the old value, in the value loss."""
    weight: PositiveOrSchedule = 0.5
    """The coefficient of the value loss."""
    warmup: NonNegativeInt = 0
    """Steps at the start in which only the critic learns. The schedule of `learner.lr` begins after them."""


class RefillConfig(Section):
    """DAPO's dynamic sampling: a group whose scores are all equal is dropped, and another is sampled."""

    grader: str | None = None
    """The grader whose scores are compared. By default, the environment's first."""
    max_batches: PositiveInt = 20
    """The run stops if it drops this many times the number of groups in flight without filling a batch."""


class OverlongConfig(Section):
    """DAPO's soft length penalty, which lowers the reward linearly as a reply nears `rollout.max_new_tokens`."""

    buffer: PositiveInt | None = None
    """The number of tokens before the limit at which the penalty begins. By default, a fifth of the limit."""
    penalty: PositiveOrSchedule = 1.0
    """The penalty at the limit."""


class AlgorithmConfig(Section):
    """The RL algorithm. The preset named by `use` supplies whatever the recipe leaves out."""

    use: str
    """The preset. It can change the defaults of the keys below. See docs/algorithms.md."""
    group_size: PositiveInt = 8
    """Episodes sampled for each task. PPO can use 1."""
    groups_per_step: PositiveInt = 4
    """Graded groups in a batch, including those whose rewards are all equal. With `refill`, only kept groups count."""
    advantage: AdvantageConfig
    """The advantage estimator."""
    loss: LossConfig
    """The policy loss."""
    correction: CorrectionConfig | None = None
    """An importance-sampling correction for samples from an older policy."""
    normalise: Literal["tokens", "sequences", "constant"] = "tokens"
    """What the summed loss is divided by: the update's `tokens`; its `sequences` times each one's own length; or a
    `constant`, its sequences times `rollout.max_new_tokens`.
    """
    whiten: bool = False
    """Scales the advantages of the batch's tokens to mean 0 and standard deviation 1."""
    kl: NonNegativeSchedule = Schedule(value=0)
    """The coefficient of the KL term in the loss. The reference is the run's first model, which under LoRA needs no
    second copy.
    """
    entropy: Schedule = Schedule(value=0)
    """The coefficient of the entropy bonus."""
    minibatches: PositiveInt = 1
    """How many parts a batch is divided into. Each part is one optimizer update."""
    epochs: PositiveInt = 1
    """Passes over each batch. A step makes `minibatches` times `epochs` updates, and publishes one version."""
    critic: Annotated[CriticConfig | None, Switch] = None
    """A value function, which the advantage `gae` needs."""
    refill: Annotated[RefillConfig | None, Switch] = None
    """Replaces groups whose scores are all equal."""
    overlong: Annotated[OverlongConfig | None, Switch] = None
    """Penalises replies that come near the length limit."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.group_size == 1 and (self.refill or self.advantage.use in ("standardised", "centred", "leave_one_out")):
            raise BadKey("group_size", "a lone episode has nothing to be compared with.\nUse 2 or more, or use: ppo.")
        if self.minibatches > (episodes := self.group_size * self.groups_per_step):
            raise BadKey("minibatches", f"a batch has only {episodes} episodes to divide.\nUse fewer.")
        return self

    @property
    def needs_reference(self) -> bool:
        parts = filter(None, (self.loss, self.correction))
        return not self.kl.is_zero or any("reference_logprobs" in needs_of(part.plugin.load()) for part in parts)

    def main_grader(self, env: EnvConfig) -> str:
        """The one that says whether a task was solved, before any shaping. Empty if there is none."""
        if self.refill and self.refill.grader:
            return self.refill.grader
        return next(iter(env.graders), "")
