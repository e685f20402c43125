"""Every recipe key, with its type, default and meaning. docs/generate.py makes docs/keys.md from these."""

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

from rl.config.chat import ChatConfig
from rl.config.episodes import EpisodesConfig
from rl.config.grader import GraderConfig
from rl.config.operations import JobConfig, MetricsConfig
from rl.config.passthrough import check_deepspeed, check_vllm
from rl.config.resilience import GuardConfig, SupervisionConfig
from rl.config.section import AutoOrSwitch, BadKey, NonNegativeSchedule, Schedule, Section, Strings, Switch, Use
from rl.config.serving import LIVE, ServeConfig, TuneConfig
from rl.config.stage import StageConfig
from rl.core.errors import nearest
from rl.core.plugins import RESERVED, registered

_OFFLOAD_STAGES = {"none": 0, "optimizer": 1, "all": 3}


class CurriculumConfig(Section):
    """Draws a task less often while its episodes keep getting the same score from the first grader."""

    floor: Annotated[float, Field(ge=0.01, le=1)] = 0.1
    """The lowest chance of being drawn. The chance is 4 / (4 + repeats), and one group with mixed scores
    restores it.
    """


class EnvConfig(Use):
    """A source of tasks, with its graders. One without training tasks, or with weight 0, is only evaluated."""

    kind = "env"
    graders: dict[str, GraderConfig] = {}
    """The reward functions, by name. RL needs at least one."""
    weight: NonNegativeSchedule = Schedule(value=1)
    """Its share of the groups, relative to the other environments."""
    timeout_s: PositiveFloat = 3600.0
    """The timeout of an episode, including its wait for the engine."""
    max_tasks: PositiveInt = 2_000_000
    """How many tasks of each split are read."""
    dedupe: Literal["near", "exact", "none"] = "near"
    """Which duplicate tasks are removed. See docs/data.md."""
    curriculum: Annotated[CurriculumConfig | None, Switch] = None
    """Draws uninformative tasks less often."""


class AdvantageConfig(Use):
    """An advantage estimator, with its options."""

    kind = "advantage"


class LossConfig(Use):
    """A policy loss, with its options."""

    kind = "loss"


class CorrectionConfig(Use):
    """An importance-sampling correction, with its options."""

    kind = "correction"


class TransportConfig(Use):
    """A plugin that carries weights from the learner to the engines, with its options."""

    kind = "transport"


RESERVED.update({config.kind: tuple(config.model_fields) for config in (GraderConfig, EnvConfig)})


class CriticConfig(Section):
    """The value function of PPO."""

    model: str | None = None
    """A separate model with the policy's vocabulary, which is trained in full, also under LoRA. By default the critic
    is a value head on the policy's layers.
    """
    lr: NonNegativeSchedule | None = None
    """The learning rate of the value head, and of the critic's own model. By default, `learner.lr`."""
    clip: PositiveFloat = 0.2
    """The clip range around the old value, in the value loss."""
    weight: PositiveFloat = 0.5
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
    penalty: PositiveFloat = 1.0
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

    def main_grader(self, env: EnvConfig) -> str:
        """The one that says whether a task was solved, before any shaping. Empty if there is none."""
        if self.refill and self.refill.grader:
            return self.refill.grader
        return next(iter(env.graders), "")


class Placed(Section):
    """What each actor of a role reserves on Ray, besides GPUs."""

    cpus: Annotated[float, Field(ge=0.01)] = 0.25
    """CPUs that each actor reserves on Ray."""
    threads: PositiveInt | None = None
    """Compute threads of each actor. By default the cores divided by the number of actors, and on GPUs at most 4."""
    resources: dict[str, PositiveFloat] = {}
    """Custom Ray resources, such as `{big_node: 1}`, that steer where each actor runs."""


class RolloutConfig(ChatConfig, Placed):
    """Sampling, and the inference engines that do it."""

    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """The inference engine. `auto` is `vllm` if that is installed, and otherwise `transformers`. Under `runtime:
    local`, `auto` is `transformers`.
    """
    engines: PositiveInt = 1
    """The number of engine replicas."""
    tensor_parallel: PositiveInt = 1
    """GPUs of each engine."""
    env_workers: PositiveInt = 1
    """Processes that run environments. Each plays many episodes at once."""
    max_new_tokens: PositiveInt = 256
    """The longest reply, unless an environment asks for another limit."""
    max_seq_len: PositiveInt | None = None
    """The longest context and reply together. By default 4096, or `max_new_tokens` + 2048 if that is more, within the
    model's limit.
    """
    long_prompts: Literal["error", "drop"] = "error"
    """What happens to prompts that leave too little room: `error` counts and names them, and `drop` leaves them out. A
    prompt is never truncated.
    """
    temperature: Annotated[float, Field(le=2)] = 1.0
    """The sampling temperature, at least 0.01. The learner applies it to its logits too."""
    top_p: float = 1.0
    """Only 1 is accepted, because truncated sampling biases the gradient. Evaluation has `eval.top_p`."""
    top_k: int = 0
    """A value above 0 is refused, because truncated sampling biases the gradient. Evaluation has `eval.top_k`."""
    stop: Strings = []
    """Strings that end a reply. The model's EOS tokens always do, and so does the special token that its chat template
    puts after a reply.
    """
    max_staleness: NonNegativeInt = 2
    """How many steps the learner may be ahead of a group's oldest token. With 0, training is synchronous."""
    transport: Literal["zeromq", "collective"] | TransportConfig = "zeromq"
    """How weights travel from the learner to the engines. See docs/scaling.md."""
    deltas: Literal["auto", "always", "never"] = "auto"
    """Whether weights travel as differences from the previous version. See docs/scaling.md."""
    quantization: Literal["fp8"] | None = None
    """`fp8` makes vLLM sample in FP8. See docs/gpu.md."""
    kv_cache: Literal["keep", "recompute"] = "keep"
    """What running sequences do with their KV cache at a weight update. `recompute` is slower, and makes each token
    exactly that of its version.
    """
    vllm: dict[str, Any] = {}
    """Further engine arguments for vLLM."""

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


class FrozenConfig(ChatConfig, Placed):
    """A model that is not trained, such as a judge. It runs on an engine of its own, or at the endpoint `url`."""

    model: str = Field(min_length=1)
    """A hub name or a folder. With `url`, the model's name at that endpoint."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0
    """The sampling temperature."""
    max_new_tokens: PositiveInt = 1024
    """The longest reply."""
    url: Annotated[str, Field(pattern=r"^https?://[^/\s]+")] | None = None
    """An OpenAI-compatible endpoint."""
    api_key: str | None = Field(None, repr=False)
    """The endpoint's key. It is never written to the run folder."""
    concurrency: PositiveInt = 32
    """The most requests to the endpoint at once, for each worker."""
    requests_per_minute: PositiveFloat | None = None
    """A rate limit on the endpoint, for each worker."""
    retries: NonNegativeInt = 4
    """Retries of a failed request. They back off, and obey `Retry-After`. When they run out, `rl.Outage` is raised."""
    request_timeout_s: PositiveFloat = 300.0
    """The timeout of one request to the endpoint."""
    extra_body: dict[str, Any] = {}
    """Further fields of each request to the endpoint."""
    tensor_parallel: PositiveInt = 1
    """GPUs of a local model's engine."""
    max_seq_len: PositiveInt = 8192
    """For a local model, the longest context and reply together."""
    vllm: dict[str, Any] = {}
    """Further engine arguments for a local model's vLLM."""
    _pending: bool = PrivateAttr(False)
    """During a check: a stage has yet to make this model."""


class GradingConfig(Section):
    """The workers that run graders."""

    workers: PositiveInt = 1
    """The number of grader actors."""
    processes: PositiveInt = 2
    """Processes of each worker, for synchronous graders."""
    max_failure_rate: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The run stops when a larger share of an environment's episodes gets no reward. It is measured over two steps'
    worth of episodes, and at least 32.
    """
    outage_s: NonNegativeFloat = 900.0
    """How long the run waits for a judge that is down."""


class LoraConfig(Section):
    """Trains a LoRA adapter instead of all weights."""

    rank: Annotated[int, Field(ge=1, le=512)] = 16
    """The adapter's rank."""
    alpha: PositiveFloat = 32.0
    """The adapter's scaling numerator: its output is multiplied by `alpha` / `rank`."""
    targets: Strings = []
    """Layers to adapt, such as `[q_proj, v_proj]`. By default, every linear layer but the head and routers."""
    experts: AutoOrSwitch = "auto"
    """Whether a mixture's routed experts get an adapter too. With `auto` they do where peft would give them one. See
    docs/experts.md."""
    export: Literal["adapter", "merged"] = "adapter"
    """What `model/` holds: an `adapter` for peft and vLLM, or a `merged` model."""


class LearnerConfig(Placed):
    """The optimizer, and the processes that train. See docs/learner.md."""

    ranks: PositiveInt = 1
    """The number of processes, with one GPU each."""
    sequence_parallel: PositiveInt = 1
    """How many ranks share each micro-batch, so that a context need not fit one GPU. It must divide `ranks` and the
    model's attention heads.
    """
    expert_parallel: PositiveInt = 1
    """How many ranks the experts of a mixture are divided among. It must divide `ranks` and the number of experts."""
    replay_routing: bool = False
    """In a mixture, sends each token to the experts that the engine chose for it. See docs/experts.md."""
    zero_stage: Literal[0, 1, 2, 3] | None = None
    """DeepSpeed's ZeRO stage. By default 0 for one rank, and 2 for several or with `offload`. Under `bfloat16` it is at
    least 1.
    """
    lr: NonNegativeSchedule = Schedule(value=1e-6)
    """AdamW's learning rate."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one forward pass, with shared prefixes counted once. By default, what fits in 2 GiB of activations on a
    CPU, up to 2048, or in a fifth of a GPU, up to 16384.
    """
    activation_checkpointing: bool = False
    """Recomputes activations in the backward pass, to save memory."""
    compile: AutoOrSwitch = "auto"
    """Whether the layers and the head are compiled. `auto` does so on GPUs, unless the run is deterministic. On a CPU,
    `true` needs a C++ compiler.
    """
    offload: Literal["none", "optimizer", "all"] = "none"
    """Moves the `optimizer` state, or `all` of that and the weights, to the host. `all` implies ZeRO stage 3."""
    lora: Annotated[LoraConfig | None, Switch] = None
    """Trains an adapter instead of all weights."""
    deepspeed: dict[str, Any] = {}
    """Further settings for DeepSpeed's configuration."""
    timeout_s: PositiveFloat = 3600.0
    """The timeout of an update or a save."""

    _check_deepspeed = field_validator("deepspeed")(check_deepspeed)

    @classmethod
    def _hint(cls, key: str) -> str:
        if key.startswith("tensor_parallel"):
            return "Only engines have it, as rollout.tensor_parallel. The learner has zero_stage and sequence_parallel."
        return super()._hint(key)

    @model_validator(mode="after")
    def _stage_can_offload(self) -> Self:
        if self.zero_stage is not None and self.zero_stage < (least := _OFFLOAD_STAGES[self.offload]):
            raise BadKey("offload", f"{self.offload} needs zero_stage {least} or more.\nRaise that, or remove it.")
        return self

    @model_validator(mode="after")
    def _parallelism_divides_ranks(self) -> Self:
        for key in ("sequence_parallel", "expert_parallel"):
            if self.ranks % (size := getattr(self, key)):
                divisors = " or ".join(str(n) for n in range(1, self.ranks + 1) if self.ranks % n == 0)
                remedy = f"Use {divisors}, or make learner.ranks a multiple of {size}."
                raise BadKey(key, f"{size} does not divide learner.ranks, which is {self.ranks}.\n{remedy}")
        return self

    @property
    def replicas(self) -> int:
        """How many groups of ranks train on different sequences. Rank `r` is in group `r // sequence_parallel`."""
        return self.ranks // self.sequence_parallel

    def stage(self, dtype: str) -> int:
        """The ZeRO stage in effect. DeepSpeed keeps float32 master weights only from stage 1 on."""
        default = 2 if self.ranks > 1 or self.offload != "none" else 0
        chosen = default if self.zero_stage is None else self.zero_stage
        return max(chosen, _OFFLOAD_STAGES[self.offload], int(dtype == "bfloat16"))


class EvalConfig(Section):
    """Evaluation on held-out tasks. It runs before the first step, at intervals, and after the last step."""

    every: NonNegativeInt = 50
    """Steps between evaluations. With 0, only the first and the last evaluation run."""
    tasks: NonNegativeInt = 200
    """The most tasks of each environment. They are the same whatever the seed. 0 turns evaluation off."""
    samples: PositiveInt = 1
    """Episodes of each task. With k of them, `score` is avg@k, and pass@k is reported too."""
    pass_score: float = 1.0
    """The reward that counts as a pass."""
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """The sampling temperature. By default 0 for one sample, and otherwise `rollout.temperature`."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling. 1 turns it off."""
    top_k: NonNegativeInt = 0
    """Samples among this many of the likeliest tokens. 0 turns it off."""
    max_new_tokens: PositiveInt | None = None
    """The longest reply. By default, `rollout.max_new_tokens`."""


class CheckpointConfig(Section):
    """The checkpoints from which a run resumes. See docs/runs.md."""

    every: NonNegativeInt = 50
    """Steps between checkpoints. There is always one at the end."""
    keep: PositiveInt = 2
    """How many checkpoints are kept."""
    evaluated: bool = False
    """Also keeps the model of every evaluation, so that `rl select` can choose among them."""


class Recipe(Section):
    """One stage's settings. Only workflows, methods and the trainer's set-up see it whole."""

    model: str = Field(min_length=1)
    """The model to train: a hub name or a folder."""
    run_dir: str
    """The run folder. By default `runs/` and the recipe's name, with `-serve` or `-tune` for those commands. For a
    dict, the name is the script's, or `python`.
    """
    seed: NonNegativeInt = 0
    """Sets the order of tasks and each request's seed."""
    steps: PositiveInt = 100
    """The length of the run. A step trains on one batch, and publishes one version of the weights."""
    deterministic: bool = False
    """Makes a run repeatable bit for bit, with one engine and no staleness. See docs/faults.md."""
    runtime: Literal["ray", "local"] = "ray"
    """`local` runs everything in the caller's process, without Ray and with one learner rank, so that `print` and
    `breakpoint()` work in plugins. See docs/debugging.md.
    """
    strict: bool = False
    """Stops the run at the first failure of an environment, a tool or a grader."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if the cluster has GPUs, and otherwise `cpu`."""
    dtype: Literal["auto", "fastest", "float32", "bfloat16"] = "auto"
    """`auto` is `bfloat16` on GPUs and `float32` on CPUs. `fastest` also takes `bfloat16` where the driver's processor
    has instructions for it (AMX, AVX-512 BF16, Arm BF16).
    """
    float32_logits: bool = False
    """Under `bfloat16`, the engines and the learner leave logits unrounded. See docs/gpu.md."""
    share_gpu: Literal["auto", "never", "split", "turns"] = "auto"
    """Whether an engine and a learner rank share a GPU: side by side (`split`) or alternately (`turns`). `auto` shares
    only where there is a single GPU. See docs/learner.md.
    """
    stages: dict[str, SerializeAsAny[StageConfig]] = {}
    """The stages of a pipeline, by name and in order. Without any, the recipe is one stage of RL.

    Once loaded, it holds at most one. A pipeline is a recipe for each of its stages.
    """
    envs: dict[str, EnvConfig] = {}
    """The environments, by name. Several make a mixture. RL needs at least one."""
    frozen: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], FrozenConfig] = {}
    """Models that are not trained, such as judges, by name."""
    algorithm: AlgorithmConfig
    """The RL algorithm and the batch size."""
    rollout: RolloutConfig = RolloutConfig()
    """Sampling and the inference engines."""
    grading: GradingConfig = GradingConfig()
    """The workers that run graders."""
    learner: LearnerConfig = LearnerConfig()
    """The optimizer, LoRA, sharding and memory."""
    eval: EvalConfig = EvalConfig()
    """Evaluation on held-out tasks."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """How often to save, and what to keep."""
    episodes: EpisodesConfig = EpisodesConfig()
    """Which episodes are kept on disk, and in which format."""
    supervision: SupervisionConfig = SupervisionConfig()
    """When actors are restarted."""
    guard: GuardConfig = GuardConfig()
    """Checks on the health of training."""
    metrics: MetricsConfig = MetricsConfig()
    """Prometheus, TensorBoard and Weights & Biases."""
    job: JobConfig = JobConfig()
    """What `rl submit` sends to a cluster."""
    serve: ServeConfig = ServeConfig()
    """The settings of `rl serve`. Other commands only check them."""
    tune: TuneConfig = TuneConfig()
    """The settings of `rl tune-harness`. Other commands only check them."""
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
        chats = {("rollout",): self.rollout} | {("frozen", name): config for name, config in self.frozen.items()}
        found |= {(*keys, "parser"): chat.parser for keys, chat in chats.items() if isinstance(chat.parser, Use)}
        for name, env in self.envs.items():
            found["envs", name] = env
            found |= {("envs", name, "graders", key): grader for key, grader in env.graders.items()}
        return found | {("serve", "graders", key): grader for key, grader in self.serve.graders.items()}
