"""Whether each engine shares a GPU with a learner rank, and how."""

from dataclasses import dataclass
from typing import Literal

from rl.config.recipe import Recipe
from rl.core.errors import UserError
from rl.learner.memory import Estimate

_USABLE = 0.92  # Allocators fragment, so nothing is planned for the rest.
_ROOMY_CACHE = 16  # Sequences of full length. With fewer, taking turns is faster than a split.


@dataclass(frozen=True)
class Colocation:
    mode: Literal["split", "turns"]
    engine_share: float


def choose_colocation(
    recipe: Recipe, gpus: float, gpu_bytes: float | None, memory: Estimate | None
) -> Colocation | None:
    rollout, mode = recipe.rollout, recipe.share_gpu
    pairs = rollout.engines == recipe.learner.ranks and rollout.tensor_parallel == 1
    has_both = recipe.envs and recipe.has_learner
    if mode == "never" or not has_both or (mode == "auto" and not (gpus == rollout.engines == 1 and pairs)):
        return None
    if not pairs:
        raise UserError(
            f"share_gpu is {mode}, which puts one engine beside each learner rank.\n"
            "Make rollout.engines equal learner.ranks, and rollout.tensor_parallel 1."
        )
    if gpu_bytes is None or memory is None:
        return Colocation("turns" if mode == "auto" else mode, 0.4)
    left = _USABLE * gpu_bytes - memory.learner
    if mode == "auto":
        mode = "split" if left >= memory.engine + _ROOMY_CACHE * memory.engine_cache else "turns"
    if mode == "turns":
        left += memory.learner_activations
    return Colocation(mode, round(min(0.85, max(left, memory.engine) / gpu_bytes), 2))
