"""Every recipe key, with its type and default. docs/recipes.md describes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from rl.config.grader import GraderConfig
from rl.config.operations import JobConfig, MetricsConfig
from rl.config.passthrough import check_deepspeed, check_vllm
from rl.config.resilience import GuardConfig, SupervisionConfig
from rl.config.section import BadKey, NonNegativeSchedule, Schedule, Section, Strings, Switch, Use
from rl.config.serving import LIVE, ServeConfig, TuneConfig
from rl.config.stage import StageConfig
from rl.core.errors import nearest
from rl.core.plugins import RESERVED, registered

_OFFLOAD_STAGES = {"none": 0, "optimizer": 1, "all": 3}


class CurriculumConfig(Section):
    floor: Annotated[float, Field(ge=0.01, le=1)] = 0.1


class EnvConfig(Use):
    kind = "env"
    graders: dict[str, GraderConfig] = {}
    weight: NonNegativeSchedule = Schedule(value=1)
    timeout_s: PositiveFloat = 3600.0
    max_tasks: PositiveInt = 2_000_000
    dedupe: Literal["near", "exact", "none"] = "near"
    curriculum: Annotated[CurriculumConfig | None, Switch] = None


class AdvantageConfig(Use):
    kind = "advantage"


class LossConfig(Use):
    kind = "loss"


class CorrectionConfig(Use):
    kind = "correction"


class TransportConfig(Use):
    kind = "transport"


RESERVED.update({config.kind: tuple(config.model_fields) for config in (GraderConfig, EnvConfig)})


class CriticConfig(Section):
    model: str | None = None
    lr: NonNegativeSchedule | None = None
    clip: PositiveFloat = 0.2
    weight: PositiveFloat = 0.5
    warmup: NonNegativeInt = 0


class RefillConfig(Section):
    grader: str | None = None
    max_batches: PositiveInt = 20


class OverlongConfig(Section):
    buffer: PositiveInt | None = None
    penalty: PositiveFloat = 1.0


class AlgorithmConfig(Section):
    """The preset named by `use` supplies whatever the recipe leaves out."""

    use: str
    group_size: PositiveInt = 8
    groups_per_step: PositiveInt = 4
    advantage: AdvantageConfig
    loss: LossConfig
    correction: CorrectionConfig | None = None
    normalise: Literal["tokens", "sequences", "constant"] = "tokens"
    whiten: bool = False
    kl: NonNegativeSchedule = Schedule(value=0)
    entropy: Schedule = Schedule(value=0)
    minibatches: PositiveInt = 1
    epochs: PositiveInt = 1
    critic: Annotated[CriticConfig | None, Switch] = None
    refill: Annotated[RefillConfig | None, Switch] = None
    overlong: Annotated[OverlongConfig | None, Switch] = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.group_size == 1 and (self.refill or self.advantage.use in ("standardised", "centred", "leave_one_out")):
            raise BadKey("group_size", "a lone episode has nothing to be compared with.\nUse 2 or more, or use: ppo.")
        if self.minibatches > (episodes := self.group_size * self.groups_per_step):
            raise BadKey("minibatches", f"a batch has only {episodes} episodes to divide.\nUse fewer.")
        return self

    def main_grader(self, env: EnvConfig) -> str:
        """The one that says whether a task was solved, before any shaping. Empty if there is none."""
        if self.refill and self.refill.grader:
            return self.refill.grader
        return next(iter(env.graders), "")


class Placed(Section):
    """What each actor of a role reserves on Ray, besides GPUs."""

    cpus: Annotated[float, Field(ge=0.01)] = 0.25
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
    transport: Literal["zeromq", "collective"] | TransportConfig = "zeromq"
    deltas: Literal["auto", "always", "never"] = "auto"
    quantization: Literal["fp8"] | None = None
    kv_cache: Literal["keep", "recompute"] = "keep"
    vllm: dict[str, Any] = {}

    _check_vllm = field_validator("vllm")(check_vllm)

    @field_validator("transport", mode="before")
    @classmethod
    def _shipped_or_plugin(cls, value: Any) -> Any:
        use = value.get("use") if isinstance(value, dict) else value
        if use in ("zeromq", "collective") and value in (use, {"use": use}):
            return use
        is_plugin = isinstance(use, str) and (":" in use or use.startswith("<") or use in registered("transport"))
        if not is_plugin or use in ("collective", "ipc"):  # Placement decides where those two can work.
            raise ValueError("Use zeromq or collective, or file.py:name for a transport of your own")
        return value

    @field_validator("deltas", mode="before")
    @classmethod
    def _as_a_switch(cls, value: Any) -> Any:
        return "always" if value is True else "never" if value is False else value

    @field_validator("quantization", mode="before")
    @classmethod
    def _as_typed(cls, value: Any) -> Any:
        word = str(value).lower()
        return None if word in ("none", "false") else word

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


class FrozenConfig(Placed):
    model: str = Field(min_length=1)
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0
    max_new_tokens: PositiveInt = 1024
    url: Annotated[str, Field(pattern=r"^https?://[^/\s]+")] | None = None
    api_key: str | None = Field(None, repr=False)
    concurrency: PositiveInt = 32
    requests_per_minute: PositiveFloat | None = None
    retries: NonNegativeInt = 4
    request_timeout_s: PositiveFloat = 300.0
    extra_body: dict[str, Any] = {}
    tensor_parallel: PositiveInt = 1
    max_seq_len: PositiveInt = 8192
    chat_template_kwargs: dict[str, Any] = {}
    vllm: dict[str, Any] = {}
    _pending: bool = PrivateAttr(False)
    """During a check: a stage has yet to make this model."""


class GradingConfig(Section):
    workers: PositiveInt = 1
    processes: PositiveInt = 2
    max_failure_rate: Annotated[float, Field(ge=0, lt=1)] = 0.5
    outage_s: NonNegativeFloat = 900.0


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=1, le=512)] = 16
    alpha: PositiveFloat = 32.0
    targets: Strings = []
    export: Literal["adapter", "merged"] = "adapter"


class LearnerConfig(Placed):
    ranks: PositiveInt = 1
    zero_stage: Literal[0, 1, 2, 3] | None = None
    lr: NonNegativeSchedule = Schedule(value=1e-6)
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    micro_batch_tokens: PositiveInt | None = None
    activation_checkpointing: bool = False
    compile: Literal["auto"] | bool = "auto"
    offload: Literal["none", "optimizer", "all"] = "none"
    lora: Annotated[LoraConfig | None, Switch] = None
    deepspeed: dict[str, Any] = {}
    timeout_s: PositiveFloat = 3600.0

    _check_deepspeed = field_validator("deepspeed")(check_deepspeed)

    @field_validator("compile", mode="before")
    @classmethod
    def _auto_or_switch(cls, value: Any) -> Any:
        if value not in ("auto", True, False):  # pydantic would report each of the two types by itself.
            raise ValueError("Use auto, true or false")
        return value

    @model_validator(mode="after")
    def _stage_can_offload(self) -> Self:
        if self.zero_stage is not None and self.zero_stage < (least := _OFFLOAD_STAGES[self.offload]):
            raise BadKey("offload", f"{self.offload} needs zero_stage {least} or more.\nRaise that, or remove it.")
        return self

    def stage(self, dtype: str) -> int:
        """The ZeRO stage in effect. DeepSpeed keeps float32 master weights only from stage 1 on."""
        default = 2 if self.ranks > 1 or self.offload != "none" else 0
        chosen = default if self.zero_stage is None else self.zero_stage
        return max(chosen, _OFFLOAD_STAGES[self.offload], int(dtype == "bfloat16"))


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
    evaluated: bool = False


class Recipe(Section):
    """One stage's settings. Only workflows, methods and the trainer's set-up see it whole."""

    model: str = Field(min_length=1)
    run_dir: str
    seed: NonNegativeInt = 0
    steps: PositiveInt = 100
    deterministic: bool = False
    runtime: Literal["ray", "local"] = "ray"
    strict: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "fastest", "float32", "bfloat16"] = "auto"
    float32_logits: bool = False
    share_gpu: Literal["auto", "never", "split", "turns"] = "auto"
    stages: dict[str, SerializeAsAny[StageConfig]] = {}
    """At most one. A pipeline is a recipe for each of its stages."""
    envs: dict[str, EnvConfig] = {}
    frozen: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], FrozenConfig] = {}
    algorithm: AlgorithmConfig
    rollout: RolloutConfig = RolloutConfig()
    grading: GradingConfig = GradingConfig()
    learner: LearnerConfig = LearnerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    supervision: SupervisionConfig = SupervisionConfig()
    guard: GuardConfig = GuardConfig()
    metrics: MetricsConfig = MetricsConfig()
    job: JobConfig = JobConfig()
    serve: ServeConfig = ServeConfig()
    tune: TuneConfig = TuneConfig()
    _serves: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _refill_names_a_grader(self) -> Self:
        grader = self.algorithm.refill and self.algorithm.refill.grader
        for name, env in self.envs.items():
            if grader and env.graders and grader not in env.graders and not env.weight.is_zero:
                hint = nearest(grader, env.graders)
                raise BadKey("algorithm.refill.grader", f"envs.{name} has no grader named {grader}. {hint}")
        return self

    @property
    def stage(self) -> StageConfig:
        return next(iter(self.stages.values()), StageConfig(use="rl"))

    @property
    def stage_name(self) -> str:
        return next(iter(self.stages), "rl")

    @property
    def serves(self) -> bool:
        """Whether it was loaded for `rl serve`."""
        return self._serves

    @property
    def graders(self) -> dict[str, dict[str, GraderConfig]]:
        """By environment."""
        live = {LIVE: self.serve.graders} if self.serves else {}
        return {name: env.graders for name, env in self.envs.items()} | live

    @property
    def is_local(self) -> bool:
        return self.runtime == "local"

    @property
    def local_models(self) -> dict[str, FrozenConfig]:
        """The frozen models that need an engine."""
        return {name: config for name, config in self.frozen.items() if not config.url}

    def uses(self) -> dict[tuple[str, ...], Use]:
        """Every plugin of the recipe, by its path of keys."""
        found: dict[tuple[str, ...], Use] = {
            ("algorithm", name): value for name, value in self.algorithm if isinstance(value, Use)
        }
        if isinstance(self.rollout.transport, Use):
            found["rollout", "transport"] = self.rollout.transport
        for name, env in self.envs.items():
            found["envs", name] = env
            found |= {("envs", name, "graders", key): grader for key, grader in env.graders.items()}
        return found | {("serve", "graders", key): grader for key, grader in self.serve.graders.items()}
