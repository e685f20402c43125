"""The recipe's keys for sampling and the inference engines."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from rl.config.chat import ChatConfig
from rl.config.passthrough import check_vllm
from rl.config.placed import Placed
from rl.config.section import Schedule, Strings, Use, plain_if_constant
from rl.core.kept_sets import MAX_TOP_K
from rl.core.plugins import registered


class TransportConfig(Use):
    """A plugin that carries weights from the learner to the engines, with its options."""

    kind = "transport"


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
    temperature: Annotated[float | Schedule, plain_if_constant(Schedule)] = 1.0
    """The sampling temperature, from 0.01 to 2. The learner applies it to its logits too."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling, among the `top_k` likeliest tokens, or 1024 without that. 1 turns it off. The learner
    renormalises over the tokens that the engine kept. See docs/sampling.md.
    """
    top_k: int = 0
    """Samples among this many of the likeliest tokens, from 2 to 8192. 0 or -1 turns it off."""
    stop: Strings = []
    """Strings that end a reply. The model's EOS tokens always do, and so does the special token that its chat template
    puts after a reply.
    """
    max_staleness: NonNegativeInt | Literal["auto"] = 2
    """How many steps the learner may be ahead of a group's oldest token. With 0, training is synchronous. `auto`
    steers it by the measured drift. See docs/staleness.md.
    """
    staleness_ceiling: PositiveInt = 16
    """The most that `max_staleness: auto` allows."""
    max_drift: PositiveFloat = 0.02
    """The drift that `max_staleness: auto` aims to stay under: the KL divergence from the policy that sampled a batch
    to the one that trains on it, in nats for each token.
    """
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
    def _samples(cls, temperature: float | Schedule) -> float | Schedule:
        schedule = Schedule.of(temperature)
        if max(schedule.extremes) > 2:
            raise ValueError("Use 2 or less")
        if min(schedule.extremes) < 0.01:
            where = "" if schedule.is_constant else " at every step, also in a warm-up and as `final`"
            raise ValueError(f"Training needs varied replies, so use 0.01 or more{where}. Evaluation can be greedy")
        return temperature

    @field_validator("top_k")
    @classmethod
    def _leaves_a_choice(cls, top_k: int) -> int:
        if top_k == 1:
            raise ValueError("Training needs varied replies, so use 2 or more. Evaluation can be greedy")
        if top_k > MAX_TOP_K:
            raise ValueError(f"The kept tokens are recorded at every token, so use {MAX_TOP_K} or less, or 0 for all")
        return top_k

    @field_validator("max_staleness", mode="before")
    @classmethod
    def _steps_or_auto(cls, value: Any) -> Any:
        if value != "auto" and (isinstance(value, bool) or not str(value).removesuffix(".0").isdecimal()):
            raise ValueError("Use a number of steps from 0 up, or auto")
        return value

    @property
    def temperature_schedule(self) -> Schedule:
        return Schedule.of(self.temperature)

    @property
    def most_staleness(self) -> int:
        """The bound that holds at every step."""
        return self.staleness_ceiling if self.max_staleness == "auto" else self.max_staleness
