"""Telling the user where a run's actors will go, and how much memory they will need."""

from rl.config.recipe import Recipe
from rl.learner.memory import GIB, Estimate
from rl.orchestrator.placement import Placement, place_actors
from rl.orchestrator.runtime.ray.cluster import Cluster
from rl.runs.monitoring.display import Display
from rl.trainer.prepared import Prepared


def checked_placement(prepared: Prepared, cluster: Cluster, display: Display) -> Placement:
    memory = prepared.memory(cluster.gpu_bytes)
    placement = place_actors(prepared.recipe, cluster, memory)
    needs = {
        "an engine": memory.engine * bool(placement.of("engine")),
        "a learner rank": memory.learner * bool(placement.of("learner")),
    }
    if placement.colocation:
        needs["an engine beside a learner rank"] = memory.engine + (
            memory.learner if placement.colocation.mode == "split" else memory.learner_state
        )
    role = max(needs, key=needs.__getitem__)
    if placement.device == "cuda" and cluster.gpu_bytes and needs[role] > cluster.gpu_bytes:
        display.warn(
            f"By estimate {role} needs {needs[role] / GIB:.1f} GiB, but a GPU has {cluster.gpu_bytes / GIB:.1f}. "
            "docs/learner.md lists ways to need less."
        )
    on_hosts, have = host_bytes(prepared.recipe, memory), sum(node.get("memory", 0) for node in cluster.nodes)
    if placement.device == "cuda" and on_hosts > have > 0:
        display.warn(
            f"By estimate the run needs {on_hosts / GIB:,.0f} GiB of host memory, but there are {have / GIB:,.0f}. "
            "Use fewer rollout.engines with more tensor_parallel, or learner.lora, or more nodes."
        )
    return placement


def host_bytes(recipe: Recipe, memory: Estimate) -> float:
    """Of all engines and ranks together."""
    engines = (recipe.rollout.engines + recipe.serve.engines * recipe.serves) * bool(recipe.envs)
    return engines * memory.engine_host + recipe.learner.ranks * recipe.has_learner * memory.learner_host


def show_memory(prepared: Prepared, cluster: Cluster, display: Display) -> None:
    memory = prepared.memory(cluster.gpu_bytes)
    display.say(
        "Estimated memory on each GPU:" if cluster.gpu_bytes else "There is no GPU here. On ones of 80 GB, by estimate:"
    )
    if prepared.recipe.envs:
        display.say(
            f"  engine   {memory.engine / GIB:5.1f} GiB or more ({memory.engine_weights / GIB:.1f} of weights, and "
            f"{memory.engine_cache / GIB:.2f} of cache for each sequence of {prepared.max_seq_len:,} tokens)"
        )
    on_host = [f"{memory.engine_host / GIB:,.1f} for each engine"] * bool(prepared.recipe.envs)
    if prepared.recipe.has_learner:
        on_host.append(f"{memory.learner_host / GIB:,.1f} for each rank")
        display.say(
            f"  learner  {memory.learner / GIB:5.1f} GiB ({memory.learner_state / GIB:.1f} of weights, optimizer "
            f"and runtime, and {memory.learner_activations / GIB:.1f} of activations)"
        )
    total = host_bytes(prepared.recipe, memory)
    display.say(f"Estimated host memory beside them: {total / GIB:,.1f} GiB in all ({' and '.join(on_host)})")


def show_placement(recipe: Recipe, placement: Placement, display: Display) -> None:
    counts = {"vLLM engine" if placement.backend == "vllm" else "transformers engine": len(placement.of("engine"))}
    counts["DeepSpeed rank"] = len(placement.of("learner"))
    roles = " and ".join(f"{count} {role}{'s' * (count != 1)}" for role, count in counts.items() if count)
    roles += (
        f", and {len(servers)} more engine{'s' * (len(servers) > 1)} for users"
        if (servers := placement.of("server"))
        else ""
    )
    how = {"split": "splitting each GPU's memory", "turns": "taking turns"}
    display.say(
        f"{roles}, on {placement.device} in {placement.dtype}"
        + (f", {how[placement.colocation.mode]}" if placement.colocation else "")
    )
    if recipe.rollout.quantization and recipe.envs and recipe.has_learner:
        correction = recipe.algorithm.correction
        remedy = f"the correction {correction.use} accounts for" if correction else "nothing corrects for"
        display.say(f"Engines sample in FP8. Each step shows their gap to the learner, which {remedy}.")
    if recipe.rollout.transport == "collective" and placement.colocation and not recipe.learner.lora:
        way = "by CUDA IPC" if placement.direct else "through the host"
        display.warn(f"rollout.transport: NCCL cannot join two processes on one GPU, so weights travel {way} instead.")
