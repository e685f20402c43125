"""The recipe's keys for the learner. docs/learner.md describes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from rl.config.passthrough import check_deepspeed
from rl.config.placed import Placed
from rl.config.section import AutoOrSwitch, BadKey, NonNegativeSchedule, Schedule, Section, Strings, Switch, Use

_OFFLOAD_STAGES = {"none": 0, "optimizer": 1, "all": 3}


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


class OptimizerConfig(Use):
    """An optimizer, with its options."""

    kind = "optimizer"

    @model_validator(mode="after")
    def _leaves_the_learners_keys(self) -> Self:
        for key in {"lr", "betas", "weight_decay"} & set(self.model_extra or {}):
            raise BadKey(key, f"every optimizer gets this from learner.{key}, which would win.\nSet that instead.")
        return self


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
    optimizer: OptimizerConfig = OptimizerConfig(use="adamw")
    """The optimizer: `adamw`, `muon`, or one of your own as `file.py:name`. See docs/learner.md."""
    lr: NonNegativeSchedule = Schedule(value=1e-6)
    """The learning rate."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's betas. Any other optimizer is given them too."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay, which AdamW and Muon apply to the weights directly."""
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
