"""Whether each engine shares a GPU with a learner rank, and how."""

from dataclasses import dataclass
from typing import Literal

from rl.core.errors import UserError
from rl.learner.memory import Estimate
from rl.orchestrator.demand import Demand

_USABLE = 0.92  # Allocators fragment, so nothing is planned for the rest.
_ROOMY_CACHE = 16  # Sequences of full length. With fewer, taking turns is faster than a split.


@dataclass(frozen=True)
class Colocation:
    """`engine_share` is the part of the GPU's memory that the engine may take."""

    mode: Literal["split", "turns"]
    engine_share: float


def choose_colocation(
    demand: Demand, gpus: float, gpu_bytes: float | None, memory: Estimate | None
) -> Colocation | None:
    rollout, mode = demand.rollout, demand.share_gpu
    pairs = rollout.engines == demand.learner.ranks and rollout.tensor_parallel == 1
    has_both = demand.has_engines and demand.has_learner
    if mode == "never" or not has_both or (mode == "auto" and not (gpus == rollout.engines == 1 and pairs)):
        return None
    if not pairs:
        raise UserError(
            f"share_gpu is {mode}, which puts one engine beside each learner rank.\n"
            "Make rollout.engines equal learner.ranks, and rollout.tensor_parallel 1."
        )
    if gpu_bytes is None or memory is None:
        return Colocation("split" if mode == "split" else "turns", 0.4)
    left = _USABLE * gpu_bytes - memory.learner
    if mode == "auto":
        mode = "split" if left >= memory.engine + _ROOMY_CACHE * memory.engine_cache else "turns"
    if mode == "turns":
        left += memory.learner_activations
    share = round(min(0.85, max(left, memory.engine) / gpu_bytes), 2)
    return Colocation("split" if mode == "split" else "turns", share)
