"""What each GPU of a stage must hold, and how much of the card it may take."""

from typing import Any, NamedTuple

from rl.config.recipe import FrozenConfig
from rl.learner.memory import GIB, Estimate, engine_memory
from rl.learner.shape import ModelShape
from rl.models.files import ModelFiles, is_classifier
from rl.models.quantised import quantisation_of
from rl.orchestrator.demand import Demand

USABLE = 0.92
"""The share of a GPU that a plan fills. The rest is for fragmentation, and for the estimate's error."""
_VLLM_SHARE = 0.85  # What an engine gives vLLM as gpu_memory_utilization, on a GPU of its own.


class Need(NamedTuple):
    """The estimate for one GPU."""

    role: str
    bytes: float
    share: float = 1.0
    """The part of the GPU that this role is allowed."""

    def fits(self, gpu_bytes: float) -> bool:
        return self.bytes <= self.share * gpu_bytes

    def fits_with_margin(self, gpu_bytes: float) -> bool:
        return self.bytes <= min(self.share, USABLE) * gpu_bytes

    def shortfall(self, gpu_bytes: float) -> str:
        allowed = f", of which vLLM takes {self.share * gpu_bytes / GIB:.1f}" if self.share < 1 else ""
        return (
            f"By estimate {self.role} needs {self.bytes / GIB:.1f} GiB, but a GPU has {gpu_bytes / GIB:.1f}{allowed}."
        )


def needs_of(demand: Demand, memory: Estimate, sharing: str) -> list[Need]:
    """Of the engines and the learner. `sharing` is `split` or `turns` if they have the same GPUs."""
    needs = []
    if demand.has_engines:
        needs.append(Need("an engine", memory.engine, _vllm_share(demand.rollout.vllm)))
    if demand.has_learner:
        needs.append(Need("a learner rank", memory.learner))
    if len(needs) == 2 and sharing in ("split", "turns"):
        role = "an engine beside a learner rank" if sharing == "split" else "an engine beside a resting learner rank"
        needs.append(Need(role, memory.engine + _learner_beside(memory, sharing)))
    return needs


def engine_room(demand: Demand, memory: Estimate, gpu_bytes: float, sharing: str) -> float:
    """The bytes that are left for the KV cache on each GPU of an engine."""
    allowed = _vllm_share(demand.rollout.vllm) * gpu_bytes
    if sharing in ("split", "turns"):
        allowed = min(allowed, USABLE * gpu_bytes - _learner_beside(memory, sharing))
    return max(0.0, allowed - memory.engine + memory.engine_cache)


def _learner_beside(memory: Estimate, sharing: str) -> float:
    """When they take turns, a rank has no activations while its engine samples."""
    return memory.learner if sharing == "split" else memory.learner_state


def _vllm_share(arguments: dict[str, Any]) -> float:
    given = arguments.get("gpu_memory_utilization")
    return given if isinstance(given, int | float) else _VLLM_SHARE  # vLLM itself refuses anything else.


def frozen_needs(demand: Demand, dtype: str, gpu_bytes: float) -> list[Need]:
    return [FrozenSize(name, config).need(dtype, gpu_bytes) for name, config in demand.frozen.items()]


class FrozenSize:
    """A frozen model that has an engine of its own."""

    def __init__(self, name: str, config: FrozenConfig) -> None:
        self._name, self._config = name, config
        files = ModelFiles(config.model)
        self.config = files.config()
        self.uses_vllm = not is_classifier(self.config)
        self._shape = ModelShape.of(self.config)
        quantisation = quantisation_of(files.folder(weights=False))
        self._bits = None
        if quantisation:  # The formats that do not say 8 bits have 4, with their scales.
            self._bits = 8 if "8" in quantisation.name else 5

    def need(self, dtype: str, gpu_bytes: float, tensor_parallel: int | None = None) -> Need:
        config, shape = self._config, self._shape
        length = min(config.max_seq_len, getattr(shape.config, "max_position_embeddings", None) or config.max_seq_len)
        memory = engine_memory(shape, dtype, length, tensor_parallel or config.tensor_parallel, gpu_bytes, self._bits)
        return Need(f"frozen.{self._name}", memory.least, _vllm_share(config.vllm))
