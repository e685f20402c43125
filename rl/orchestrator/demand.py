"""What a stage asks of the hardware."""

from dataclasses import dataclass, field

from rl.config.learner import LearnerConfig
from rl.config.recipe import FrozenConfig
from rl.config.rollout import RolloutConfig
from rl.learner.memory import Estimate, Workload, estimate


@dataclass(frozen=True)
class Demand:
    """The actors that a stage needs, and the recipe's keys that decide where they go."""

    learner: LearnerConfig
    rollout: RolloutConfig
    has_learner: bool = True
    has_engines: bool = True
    graders: int = 1
    servers: int = 0
    frozen: dict[str, FrozenConfig] = field(default_factory=dict)
    """Only those that need an engine."""
    device: str = "auto"
    dtype: str = "auto"
    share_gpu: str = "auto"

    @property
    def may_snapshot_on_gpu(self) -> bool:
        """Whether ranks may keep a copy of their share on the GPU, for engines to take from there."""
        if not isinstance(self.rollout.transport, str):  # A user's is always offered one.
            return True
        if self.learner.lora:  # An adapter is small, and vLLM reads it from a file.
            return False
        could_share = self.share_gpu != "never" and self.learner.ranks == self.rollout.engines == 1
        return self.rollout.transport == "collective" or (could_share and self.learner.offload == "none")

    @property
    def resources(self) -> set[str]:
        """The names of the custom Ray resources that any role asks for."""
        return {name for role in (self.learner, self.rollout, *self.frozen.values()) for name in role.resources}

    def memory(self, workload: Workload, gpu_bytes: float | None) -> Estimate:
        return estimate(
            workload,
            self.learner,
            gpu_bytes,
            tensor_parallel=self.rollout.tensor_parallel,
            engine_bits=8 if self.rollout.quantization else None,
            has_engines=self.has_engines,
            snapshots_on_gpu=self.may_snapshot_on_gpu,
        )

    def host_bytes(self, memory: Estimate) -> float:
        """Of all engines and ranks together."""
        engines = self.rollout.engines + self.servers if self.has_engines else 0
        ranks = self.learner.ranks if self.has_learner else 0
        return engines * memory.engine_host + ranks * memory.learner_host
