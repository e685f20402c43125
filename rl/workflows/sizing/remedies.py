"""When no layout fits: what stands in the way, and what would fit instead."""

import bisect
from collections.abc import Iterator
from dataclasses import replace

from rl.config.learner import LoraConfig, OptimizerConfig
from rl.learner.memory import GIB
from rl.trainer.prepared import Prepared
from rl.workflows.sizing.hardware import Hardware
from rl.workflows.sizing.needs import USABLE, Need
from rl.workflows.sizing.search import Search

_MOST_GPUS = 1024
_LARGER_CARDS = ("H100", "H200", "B200")
_SHORTEST = 512
_FP8 = "rollout.quantization=fp8"


def nothing_fits(search: Search) -> str:
    """Every remedy that it names has been planned, and fits."""
    prepared, hardware = search.prepared, search.hardware
    remedies = [*_other_hardware(prepared, hardware), *_other_recipes(prepared, hardware)]
    if not remedies and prepared.recipe.envs:
        remedies = [f"{_FP8} on {other}" for other in _other_hardware(_in_fp8(prepared), hardware)]
    advice = f"Nor would {_MOST_GPUS:,} GPUs of any known kind, in nodes of this size. Use a smaller model."
    if remedies:
        advice = "Any one of these would fit:" + "".join(f"\n  {remedy}" for remedy in remedies)
    return f"Nothing fits {hardware}: {_obstacle(search)}.\n{advice}"


def _obstacle(search: Search) -> str:
    demand, hardware = search.demand, search.hardware

    def beyond(need: Need) -> str:
        allowed = min(need.share, USABLE) * hardware.gpu_bytes
        return f"{need.role} needs {need.bytes / GIB:,.1f} GiB on each GPU, and a plan allows it {allowed / GIB:.1f}"

    for name, size in search.frozen_parallelism.items():
        if size is None:
            return f"frozen.{name} is too large for the GPUs of one node"
    gpus = hardware.count - sum(filter(None, search.frozen_parallelism.values()))
    if demand.has_engines:
        if not search.fitting_tensor_parallel_sizes:
            most = search.tensor_parallel_sizes[-1]
            return f"even with tensor_parallel {most}, {beyond(search.engine_need(most))}"
        gpus -= search.fitting_tensor_parallel_sizes[0] * (1 + demand.servers)
    if gpus < 1 or not demand.has_learner:
        return "there are too few GPUs to give each role its own, and too little memory to share them"

    alone = replace(demand, has_engines=False)
    learners = [learner for ranks in search.rank_counts(gpus) for learner in search.learners(ranks, "none")]
    least = min((search.needs(replace(alone, learner=learner))[0] for learner in learners), key=lambda need: need.bytes)
    if least.fits_with_margin(hardware.gpu_bytes):
        return "each role fits by itself, but the nodes cannot hold them all"
    offloading = "Offloading does not make it fit either"
    if not search.can_offload:
        offloading = f"The optimizer {demand.learner.optimizer.use} cannot be offloaded"
    return f"with {gpus} for training and every saving, {beyond(least)}. {offloading}"


def _fits(prepared: Prepared, hardware: Hardware, may_offload: bool = True) -> bool:
    return next(Search(prepared, hardware).layouts(may_offload), None) is not None


def _described(prepared: Prepared, hardware: Hardware) -> str:
    if _fits(prepared, hardware, may_offload=False):
        return str(hardware)
    return f"{hardware}, with offloading to the host, which is slow"


def _enough(prepared: Prepared, hardware: Hardware, may_offload: bool) -> Hardware | None:
    """The fewest whole nodes that fit, or within one node the lowest power of two."""

    def fits(count: int) -> bool:
        return _fits(prepared, hardware.with_count(count), may_offload)

    enough = 2 ** hardware.count.bit_length()
    while enough <= _MOST_GPUS and not fits(enough):
        enough *= 2
    if enough > _MOST_GPUS:
        return None
    per_node = hardware.with_count(enough).nodes[0]
    between = [count for count in range(max(enough // 2, hardware.count) + 1, enough) if count % per_node == 0]
    return hardware.with_count([*between, enough][bisect.bisect_left(between, True, key=fits)])


def _other_hardware(prepared: Prepared, hardware: Hardware) -> Iterator[str]:
    cards = [hardware.with_card(card) for card in _LARGER_CARDS]
    larger = [other for other in cards if other.gpu_bytes > 1.05 * hardware.gpu_bytes]
    found = [_enough(prepared, hardware, may_offload) for may_offload in (False, True)]
    found.append(next((other for other in larger if _fits(prepared, other)), None))
    if not any(found):  # Then it takes more GPUs that are also larger.
        both = (_enough(prepared, other, may_offload=False) for other in larger)
        found = [next(filter(None, both), None)]
    for other in dict.fromkeys(filter(None, found)):
        yield _described(prepared, other)


def _in_fp8(prepared: Prepared) -> Prepared:
    return replace(prepared, recipe=prepared.recipe.with_value(("rollout", "quantization"), "fp8"))


def _other_recipes(prepared: Prepared, hardware: Hardware) -> Iterator[str]:
    recipe = prepared.recipe
    if prepared.has_learner and not recipe.learner.lora:
        adapted = recipe.with_value(("learner", "lora"), LoraConfig())
        if _fits(replace(prepared, recipe=adapted), hardware):
            yield "an adapter instead of all weights: learner.lora=true"

    if prepared.has_learner and recipe.learner.optimizer.use != "adamw":
        with_adamw = recipe.with_value(("learner", "optimizer"), OptimizerConfig(use="adamw"))
        if not recipe.learner.optimizer.plugin.options and _fits(replace(prepared, recipe=with_adamw), hardware):
            yield "AdamW, which can be offloaded: learner.optimizer=adamw"

    if recipe.envs and _fits(_in_fp8(prepared), hardware):
        yield f"sampling in FP8: {_FP8}"

    length = prepared.max_seq_len // 2
    while length >= _SHORTEST:
        reply = min(recipe.rollout.max_new_tokens, length * 3 // 4)
        shorter = recipe.with_value(("rollout", "max_new_tokens"), reply)
        if _fits(replace(prepared, recipe=shorter, max_seq_len=length), hardware):
            yield f"shorter sequences: rollout.max_seq_len={length} rollout.max_new_tokens={reply}"
            break
        length //= 2
