"""The keys of each kind of stage. docs/stages.md describes them."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from rl.config.section import BadKey, NonNegativeSchedule, Schedule, Section, Strings
from rl.core.plugins import DataSource

Sources = Annotated[list[DataSource], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class GateConfig(Section):
    env: str | None = None
    min_score: float | None = None
    min_gain: float | None = None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.min_score is None and self.min_gain is None:
            raise BadKey("min_score", "a gate needs this, or min_gain. Add one.")
        return self


class Stage(Section):
    gate: GateConfig | None = None


class RlConfig(Stage):
    use: Literal["rl"]


class DistillConfig(Stage):
    """On-policy. From traces, it becomes a sampling stage and a supervised one."""

    use: Literal["distill"]
    teacher: str = Field(min_length=1)
    mode: Literal["on_policy", "traces"] = "on_policy"
    reward_weight: NonNegativeFloat = 0.0


class RowStage(Stage):
    """Trains on rows. Any `envs` only evaluate."""

    train: Sources = Field(min_length=1)
    eval: DataSource | None = None
    eval_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    batch_size: PositiveInt = 32
    epochs: PositiveFloat = 1.0
    dedupe: bool = True


class SftConfig(RowStage):
    use: Literal["sft"]
    chat_template: bool = True


class DpoConfig(RowStage):
    use: Literal["dpo"]
    chat_template: bool = True
    beta: PositiveFloat = 0.1


class RewardModelConfig(RowStage):
    use: Literal["reward_model"]
    kind: Literal["outcome", "process"] = "outcome"
    head_lr: NonNegativeSchedule = Schedule(value=3e-4)
    centre: NonNegativeFloat = 0.0


class SamplingStage(Stage):
    """Plays tasks without training, and writes the best episodes as data."""

    tasks: PositiveInt | None = None
    samples: PositiveInt = 8
    keep: PositiveInt = 1
    min_reward: float | None = None
    tasks_per_step: PositiveInt = 64


class RejectionSamplingConfig(SamplingStage):
    use: Literal["rejection_sampling"]


class ConstitutionConfig(SamplingStage):
    use: Literal["constitution"]
    principles: Strings = Field(min_length=1)
    mode: Literal["revise", "rank", "deliberate"] = "revise"
    judge: str | None = None
    rounds: PositiveInt = 1
    min_judge_score: float = 0.7

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if "samples" not in self.model_fields_set:
            self.samples = {"revise": 1, "rank": 2, "deliberate": 4}[self.mode]
        if self.mode != "revise" and not self.judge:
            raise BadKey("judge", f"the mode {self.mode} needs one. Name an entry of `frozen`.")
        if self.mode == "rank" and self.samples < 2:
            raise BadKey("samples", "a pair takes two. Use 2 or more.")
        return self


class SelectConfig(Stage):
    use: Literal["select"]
    among: Strings = []
    objective: dict[str, NonNegativeFloat] = {}
    max_regression: NonNegativeFloat | dict[str, NonNegativeFloat] = {}
    max_tokens: PositiveFloat | None = None


StageConfig = Annotated[
    RlConfig
    | SftConfig
    | DpoConfig
    | RewardModelConfig
    | DistillConfig
    | RejectionSamplingConfig
    | ConstitutionConfig
    | SelectConfig,
    Field(discriminator="use"),
]
