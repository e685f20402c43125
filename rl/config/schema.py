"""Every recipe key, with its type and default. docs/recipes.md describes them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from rl.core.errors import nearest
from rl.core.plugins import RESERVED, Kind, Plugin

Share = Annotated[float, Field(ge=0, le=1)]
Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]

_GROUP_ADVANTAGES = ("standardised",)
_OUT_OF_SCOPE = ("pipeline_parallel", "expert_parallel", "sequence_parallel", "context_parallel", "fp8")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict) or cls.model_config["extra"] == "allow":
            return values
        for key, value in values.items():
            if key not in cls.model_fields:
                if str(key).startswith(_OUT_OF_SCOPE):
                    raise BadKey(key, "Inflight does not support this. Remove it; the README lists the limits.")
                raise BadKey(key, f"there is no such key. {nearest(str(key), cls.model_fields)}")
            if isinstance(value, bool) and cls.model_fields[key].annotation in (int, float):
                raise BadKey(key, f"this must be a number, not {str(value).lower()}.")
        return values


class BadKey(ValueError):
    """A fault in one key of the section being validated."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Use(Section):
    """A plugin. Keys that are not fields are the plugin's own options."""

    model_config = ConfigDict(extra="allow")
    kind: ClassVar[Kind]

    use: str
    _key: str = PrivateAttr("")
    _folder: str = PrivateAttr(".")

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str) else value

    @property
    def plugin(self) -> Plugin:
        return Plugin(self.kind, self.use, dict(self.model_extra or {}), self._key, self._folder)


class GraderConfig(Use):
    kind = "grader"
    weight: float = 1.0
    timeout_s: PositiveFloat = 30.0


class EnvConfig(Use):
    kind = "env"
    graders: dict[str, GraderConfig] = Field(min_length=1)
    weight: NonNegativeFloat = 1.0
    timeout_s: PositiveFloat = 3600.0
    max_tasks: PositiveInt = 2_000_000


class AdvantageConfig(Use):
    kind = "advantage"


class LossConfig(Use):
    kind = "loss"


RESERVED.update({config.kind: tuple(config.model_fields) for config in (GraderConfig, EnvConfig)})


class AlgorithmConfig(Section):
    """The preset named by `use` supplies whatever the recipe leaves out."""

    use: str
    group_size: PositiveInt = 8
    groups_per_step: PositiveInt = 4
    advantage: AdvantageConfig
    loss: LossConfig

    @model_validator(mode="after")
    def _comparable(self) -> Self:
        if self.group_size == 1 and self.advantage.use in _GROUP_ADVANTAGES:
            raise BadKey(
                "group_size",
                "a lone episode has nothing to be compared with, so nothing would train.\nUse 2 or more.",
            )
        return self


class Placed(Section):
    """What each actor of a role reserves on Ray, besides GPUs."""

    cpus: NonNegativeFloat = 0.25
    threads: PositiveInt | None = None
    resources: dict[str, PositiveFloat] = {}


class RolloutConfig(Placed):
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    engines: PositiveInt = 1
    tensor_parallel: PositiveInt = 1
    env_workers: PositiveInt = 1
    max_new_tokens: PositiveInt = 256
    max_seq_len: PositiveInt | None = None
    long_prompts: Literal["error", "drop"] = "error"
    temperature: Annotated[float, Field(le=2)] = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: Strings = []
    chat_template_kwargs: dict[str, Any] = {}
    max_staleness: NonNegativeInt = 2
    kv_cache: Literal["keep", "recompute"] = "keep"

    @field_validator("temperature")
    @classmethod
    def _samples(cls, value: float) -> float:
        if value < 0.01:
            raise ValueError("Training needs varied replies, so use 0.01 or more. Evaluation can be greedy")
        return value

    @model_validator(mode="after")
    def _untruncated(self) -> Self:
        for key, truncates in (("top_p", self.top_p != 1), ("top_k", self.top_k > 0)):
            if truncates:
                raise BadKey(
                    key,
                    "truncated sampling would bias the gradient, because the learner scores the whole "
                    f"distribution.\nRemove it, or lower rollout.temperature. Evaluation may use eval.{key}.",
                )
        return self


class GradingConfig(Section):
    workers: PositiveInt = 1
    processes: PositiveInt = 2
    max_failure_rate: Annotated[float, Field(ge=0, lt=1)] = 0.5


class LearnerConfig(Placed):
    ranks: PositiveInt = 1
    zero_stage: Literal[0, 1, 2, 3] | None = None
    lr: NonNegativeFloat = 1e-6
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    micro_batch_tokens: PositiveInt | None = None
    timeout_s: PositiveFloat = 3600.0


class EvalConfig(Section):
    every: NonNegativeInt = 50
    tasks: NonNegativeInt = 200
    samples: PositiveInt = 1
    pass_score: float = 1.0
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    max_new_tokens: PositiveInt | None = None


class CheckpointConfig(Section):
    every: NonNegativeInt = 50
    keep: PositiveInt = 2


class MetricsConfig(Section):
    port: Annotated[int, Field(ge=0, le=65535)] = 0


class Recipe(Section):
    model: str = Field(min_length=1)
    run_dir: str
    seed: NonNegativeInt = 0
    steps: PositiveInt = 100
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    envs: dict[str, EnvConfig] = Field(min_length=1)
    algorithm: AlgorithmConfig
    rollout: RolloutConfig = RolloutConfig()
    grading: GradingConfig = GradingConfig()
    learner: LearnerConfig = LearnerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    metrics: MetricsConfig = MetricsConfig()

    def uses(self) -> dict[tuple[str, ...], Use]:
        """Every plugin of the recipe, by its path of keys."""
        found: dict[tuple[str, ...], Use] = {
            ("algorithm", name): value for name, value in self.algorithm if isinstance(value, Use)
        }
        for name, env in self.envs.items():
            found["envs", name] = env
            found |= {("envs", name, "graders", key): grader for key, grader in env.graders.items()}
        return found
