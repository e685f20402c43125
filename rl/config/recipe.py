"""The recipe, and its smaller sections. docs/generate.py makes docs/keys.md from the keys and their docstrings."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    model_validator,
)

from rl.config.algorithm import AlgorithmConfig
from rl.config.chat import ChatConfig
from rl.config.env import EnvConfig
from rl.config.episodes import EpisodesConfig
from rl.config.grader import GraderConfig
from rl.config.learner import LearnerConfig
from rl.config.operations import JobConfig, MetricsConfig
from rl.config.placed import Placed
from rl.config.resilience import GuardConfig, SupervisionConfig
from rl.config.rollout import RolloutConfig
from rl.config.section import BadKey, Section, Use
from rl.config.serving import LIVE, ServeConfig, TuneConfig
from rl.config.stage import StageConfig
from rl.core.errors import nearest


class FrozenConfig(ChatConfig, Placed):
    """A model that is not trained, such as a judge. It runs on an engine of its own, or at the endpoint `url`."""

    model: str = Field(min_length=1)
    """A hub name, a folder or `RUN@STEP`. With `url`, the model's name at that endpoint."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0
    """The sampling temperature. An endpoint's model that refuses it samples with its own default."""
    max_new_tokens: PositiveInt = 1024
    """The longest reply, with any hidden reasoning."""
    url: Annotated[str, Field(pattern=r"^https?://[^/\s]+")] | None = None
    """An OpenAI-compatible endpoint."""
    api_key: str | None = Field(None, repr=False)
    """The endpoint's key. It is never written to the run folder."""
    concurrency: PositiveInt = 32
    """The most requests to the endpoint at once, for each worker."""
    requests_per_minute: PositiveFloat | None = None
    """A rate limit on the endpoint, for each worker."""
    retries: NonNegativeInt = 4
    """Retries of a failed request. They back off, and obey `Retry-After` and `retry-after-ms`. When they run out,
    `rl.Outage` is raised.
    """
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


class EvalConfig(Section):
    """Evaluation on held-out tasks. It runs before the first step, at intervals, and after the last step."""

    every: NonNegativeInt = 50
    """Steps between evaluations. With 0, only the first and the last evaluation run."""
    at_start: bool = True
    """Whether the untrained model is evaluated. Without that score, no gain can be measured."""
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


class CallbackConfig(Use):
    """A subclass of `rl.Callback`, with its options."""

    kind = "callback"
    timeout_s: PositiveFloat = 3600.0
    """The timeout of one call."""


class Recipe(Section):
    """One stage's settings. Only workflows, methods and the trainer's set-up see it whole."""

    model: str = Field(min_length=1)
    """The model to train: a hub name, a folder, or a step that another run has kept, as `RUN@STEP`."""
    branch: Annotated[str, Field(min_length=1)] | None = None
    """A checkpoint of another run, as `RUN@STEP`. This run goes on from there, with the optimizer's state. See
    docs/experiments.md.
    """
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
    callbacks: dict[str, CallbackConfig] = {}
    """Plugins that see each step, evaluation and checkpoint, by name. See docs/research.md."""
    job: JobConfig = JobConfig()
    """What `rl submit` sends to a cluster."""
    serve: ServeConfig = ServeConfig()
    """The settings of `rl serve`. Other commands only check them."""
    tune: TuneConfig = TuneConfig()
    """The settings of `rl tune-harness`. Other commands only check them."""
    _serves: bool = PrivateAttr(False)
    _references: dict[tuple[str, ...], str] = PrivateAttr({})

    @model_validator(mode="after")
    def _refill_names_a_grader(self) -> Self:
        grader = self.algorithm.refill and self.algorithm.refill.grader
        for name, env in self.envs.items():
            if grader and env.graders and grader not in env.graders and not env.weight.is_zero:
                hint = nearest(grader, env.graders)
                raise BadKey("algorithm.refill.grader", f"envs.{name} has no grader named {grader}. {hint}")
        return self

    @model_validator(mode="after")
    def _gain_has_a_start(self) -> Self:
        if not self.eval.at_start and self.stage.gate and self.stage.gate.min_gain is not None:
            raise BadKey("eval.at_start", "a gate's min_gain needs the first score.\nRemove one of the two.")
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

    @property
    def references(self) -> dict[tuple[str, ...], str]:
        """Each `RUN@STEP` that has given way to a model's folder, by its path of keys."""
        return self._references

    def models(self) -> dict[tuple[str, ...], str]:
        """Every model that is loaded, by its path of keys. A stage's options may name more."""
        found: dict[tuple[str, ...], str] = {("model",): self.model}
        found |= {("frozen", name, "model"): frozen.model for name, frozen in self.local_models.items()}
        if self.algorithm.critic and self.algorithm.critic.model:
            found["algorithm", "critic", "model"] = self.algorithm.critic.model
        return found

    def uses(self) -> dict[tuple[str, ...], Use]:
        """Every plugin of the recipe, by its path of keys."""
        found: dict[tuple[str, ...], Use] = {
            ("algorithm", name): value for name, value in self.algorithm if isinstance(value, Use)
        }
        found["learner", "optimizer"] = self.learner.optimizer
        found |= {("callbacks", name): callback for name, callback in self.callbacks.items()}
        if isinstance(self.rollout.transport, Use):
            found["rollout", "transport"] = self.rollout.transport
        chats = {("rollout",): self.rollout} | {("frozen", name): config for name, config in self.frozen.items()}
        found |= {(*keys, "parser"): chat.parser for keys, chat in chats.items() if isinstance(chat.parser, Use)}
        for name, env in self.envs.items():
            found["envs", name] = env
            if isinstance(env.curriculum, Use):
                found["envs", name, "curriculum"] = env.curriculum
            found |= {("envs", name, "graders", key): grader for key, grader in env.graders.items()}
        return found | {("serve", "graders", key): grader for key, grader in self.serve.graders.items()}
