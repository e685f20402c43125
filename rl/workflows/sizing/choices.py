"""A layout as the recipe's keys, each with the reason for its value."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from rl.config.recipe import Recipe
from rl.learner.memory import GIB
from rl.orchestrator.demand import Demand
from rl.workflows.planning import counted
from rl.workflows.sizing.needs import USABLE
from rl.workflows.sizing.search import MICRO_BATCHES, MOST_STALENESS, OFFLOADS, Layout, Search

_ZERO = {
    1: "Divides only the optimizer, which needs the least traffic",
    2: "Divides the optimizer and the gradients",
    3: "Divides the weights too",
}


class Choice(NamedTuple):
    """A key that the plan decides."""

    key: str
    value: Any
    reason: str

    @property
    def keys(self) -> tuple[str, ...]:
        """Its path in the recipe. The name of a frozen model may hold dots."""
        section, _, rest = self.key.partition(".")
        return tuple(filter(None, (section, *rest.rsplit(".", 1))))

    def override(self, prefix: str = "") -> str:
        value = str(self.value).lower()
        if len(self.keys) <= self.key.count("."):
            section, name, key = self.keys
            return f"{prefix}{section}={{{name}: {{{key}: {value}}}}}"
        return f"{prefix}{self.key}={value}"


def choices(search: Search, layout: Layout) -> list[Choice]:
    found = list(_general(search, layout))
    if layout.demand.has_engines:
        found += _of_engines(search, layout)
    if layout.demand.has_learner:
        found += _of_learner(search, layout)
    return found


def _general(search: Search, layout: Layout) -> Iterator[Choice]:
    """Keys that most recipes can leave alone, and that are named only if they must change."""
    recipe, demand = search.prepared.recipe, layout.demand
    if recipe.device == "cpu":
        yield Choice("device", "cuda", "The recipe asks for CPUs")
    if recipe.is_local:
        yield Choice("runtime", "ray", "The local runtime has one process, on one GPU")
    if demand.share_gpu == "auto":
        yield Choice("share_gpu", "auto", "The engine and the learner share the one GPU that they have")
    elif layout.shares_gpus and demand.rollout.max_staleness == 0:
        yield Choice("share_gpu", "turns", "In a synchronous run, GPUs of one role would wait for the other")
    elif layout.shares_gpus:
        yield Choice("share_gpu", "turns", "The learner needs so many of the GPUs that engines get none of their own")
    elif _could_share(recipe, demand):
        yield Choice("share_gpu", "never", "On GPUs of their own, sampling and training overlap")
    for name, frozen in demand.frozen.items():
        if frozen.tensor_parallel != recipe.frozen[name].tensor_parallel:
            yield Choice(f"frozen.{name}.tensor_parallel", frozen.tensor_parallel, "The fewest GPUs that hold it")


def _could_share(recipe: Recipe, demand: Demand) -> bool:
    """Under `auto`, a lone rank beside a lone engine is estimated with the snapshot that sharing would need."""
    if not (demand.has_engines and demand.has_learner) or recipe.share_gpu == "never":
        return False
    return recipe.share_gpu != "auto" or demand.learner.ranks == demand.rollout.engines == 1


def _of_engines(search: Search, layout: Layout) -> Iterator[Choice]:
    rollout = layout.demand.rollout
    gpus = f"{rollout.engines * rollout.tensor_parallel} of {search.hardware.count} GPUs"
    if layout.shares_gpus:
        reason = "One beside each rank"
    elif not search.trains_on_rows:
        reason = f"Sampling gets {gpus}"
    else:
        reason = f"Only evaluation samples, on {gpus}"
    yield Choice("rollout.engines", rollout.engines, reason)

    smaller = [size for size in search.tensor_parallel_sizes if size < rollout.tensor_parallel]
    reason = "The model fits one GPU, so engines need not talk" if search.uses_vllm else "Only vLLM can divide a model"
    if smaller:
        need = search.engine_need(smaller[-1])
        reason = "Fewer copies of the weights leave more cache, and a long reply ends sooner"
        if not need.fits_with_margin(search.hardware.gpu_bytes):
            reason = f"With {smaller[-1]}, each GPU would need {need.bytes / GIB:.1f} GiB"
    yield Choice("rollout.tensor_parallel", rollout.tensor_parallel, reason)

    if search.decides_staleness:
        reason = "The least that keeps engines and learner busy"
        if rollout.max_staleness == MOST_STALENESS:
            reason = "More batches in flight keep the engines full. A plan goes no higher"
        yield Choice("rollout.max_staleness", rollout.max_staleness, reason)
    elif rollout.max_staleness == 0:
        yield Choice("rollout.max_staleness", 0, "The recipe asks for synchronous training")


def _of_learner(search: Search, layout: Layout) -> Iterator[Choice]:
    demand, learner, written = layout.demand, layout.demand.learner, search.prepared.recipe.learner
    gpu_bytes, length = search.hardware.gpu_bytes, search.workload.max_seq_len

    def because(alternative: str, otherwise: str, **changes: Any) -> str:
        """The memory that the alternative would need, if that rules it out."""
        needs = search.needs(replace(demand, learner=learner.replace(**changes)))
        exceeded = [need.bytes for need in needs if not need.fits_with_margin(gpu_bytes)]
        return f"{alternative}, a GPU would need {max(exceeded) / GIB:.1f} GiB" if exceeded else otherwise

    reason = f"Training gets {learner.ranks} of {counted(search.hardware.count, 'GPU')}"
    if demand.has_engines and not search.trains_on_rows and not layout.shares_gpus:
        reason += ", the best balance with sampling that fits"
    yield Choice("learner.ranks", learner.ranks, reason)

    stage = learner.stage(search.workload.dtype)
    reason = _ZERO[stage] if learner.ranks > 1 else "One rank has nothing to divide"
    if stage > OFFLOADS.index(learner.offload) + 1:
        reason = because(f"At stage {stage - 1}", reason, zero_stage=stage - 1)
    yield Choice("learner.zero_stage", stage, reason)

    reason = f"A context of {length:,} tokens fits one rank"
    if learner.sequence_parallel > 1:
        shares = f"Each rank holds {-(-length // learner.sequence_parallel):,} tokens of the longest context"
        reason = because(f"{shares}. Unsplit", shares, sequence_parallel=1)
    yield Choice("learner.sequence_parallel", learner.sequence_parallel, reason)

    experts = search.workload.policy.experts
    if learner.expert_parallel > 1:
        shares = f"Each rank runs {experts // learner.expert_parallel} of {experts} experts, so fewer weights travel"
        yield Choice("learner.expert_parallel", learner.expert_parallel, shares)
    elif experts or written.expert_parallel > 1:
        can_divide = any(size > 1 and learner.ranks % size == 0 for size in search.expert_parallel_sizes)
        reason = "Sending tokens to other ranks would gain nothing" if can_divide else "No experts can be divided here"
        yield Choice("learner.expert_parallel", 1, reason)

    reason = "The activations fit, so no layer is computed twice"
    if learner.activation_checkpointing:
        reason = because("Without it", "It leaves room for larger micro-batches", activation_checkpointing=False)
    yield Choice("learner.activation_checkpointing", learner.activation_checkpointing, reason)

    tokens = learner.micro_batch_tokens or 0
    larger = [size for size in MICRO_BATCHES if size > tokens]
    if larger:
        reason = f"The most that stays within {USABLE:.0%} of a GPU"
    elif tokens > MICRO_BATCHES[0]:
        reason = "A rank needs room for that much of the longest context anyway"
    else:
        reason = "It fits, and more would gain little"
    yield Choice("learner.micro_batch_tokens", tokens, reason)

    if learner.offload != "none":
        yield Choice("learner.offload", learner.offload, "Nothing fits with less on the host. It is slow")
    elif written.offload != "none":
        yield Choice("learner.offload", "none", "All of it fits on the GPUs")
