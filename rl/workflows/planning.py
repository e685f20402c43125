"""Telling the user where a run's actors will go, and how much memory they will need."""

from dataclasses import replace

from rl.core.errors import UserError
from rl.learner.memory import GIB, Estimate
from rl.models.families import family_of
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.demand import Demand
from rl.orchestrator.placement import Placement, place_actors
from rl.runs.monitoring.display import Display
from rl.trainer.prepared import Prepared


def checked_placement(prepared: Prepared, cluster: Cluster, display: Display) -> Placement:
    """Warns if the actors may not fit into memory."""
    memory = prepared.memory(cluster.gpu_bytes)
    placement = _place_on_working_backend(prepared, cluster, memory, display)
    if placement.device != "cuda":
        return placement

    needs = {
        "an engine": memory.engine if placement.of("engine") else 0,
        "a learner rank": memory.learner if placement.of("learner") else 0,
    }
    if placement.colocation:
        learner = memory.learner if placement.colocation.mode == "split" else memory.learner_state
        needs["an engine beside a learner rank"] = memory.engine + learner
    role = max(needs, key=needs.__getitem__)
    if cluster.gpu_bytes and needs[role] > cluster.gpu_bytes:
        display.warn(
            f"By estimate {role} needs {needs[role] / GIB:.1f} GiB, but a GPU has {cluster.gpu_bytes / GIB:.1f}. "
            "docs/learner.md lists ways to need less."
        )
    on_hosts, have = host_bytes(prepared.demand, memory), sum(node.get("memory", 0) for node in cluster.nodes)
    if on_hosts > have > 0:
        display.warn(
            f"By estimate the run needs {on_hosts / GIB:,.0f} GiB of host memory, but there are {have / GIB:,.0f}. "
            "Use fewer rollout.engines with more tensor_parallel, or learner.lora, or more nodes."
        )
    return placement


def _place_on_working_backend(prepared: Prepared, cluster: Cluster, memory: Estimate, display: Display) -> Placement:
    """Where vLLM cannot run the model, `rollout.backend: auto` gives way to transformers."""
    demand = prepared.demand
    placement = place_actors(demand, cluster, memory)
    if placement.backend != "vllm" or not demand.has_engines:
        return placement
    config = prepared.model.config()
    obstacle = family_of(config).vllm_obstacle(placement.device, placement.dtype)
    if obstacle is None:
        return placement
    if demand.rollout.backend == "vllm":
        raise UserError(
            f"rollout.backend is vllm, which cannot run this {config.model_type} model: {obstacle.cause}.\n"
            f"Set rollout.backend=transformers, or {obstacle.remedy}."
        )
    display.warn(f"Sampling with transformers, which is slower: {obstacle.cause}. To use vLLM, {obstacle.remedy}.")
    rollout = demand.rollout.model_copy(update={"backend": "transformers"})
    return place_actors(replace(demand, rollout=rollout), cluster, memory)


def host_bytes(demand: Demand, memory: Estimate) -> float:
    """Of all engines and ranks together."""
    engines = demand.rollout.engines + demand.servers if demand.has_engines else 0
    ranks = demand.learner.ranks if demand.has_learner else 0
    return engines * memory.engine_host + ranks * memory.learner_host


def show_memory(prepared: Prepared, cluster: Cluster, display: Display) -> None:
    memory, demand, on_host = prepared.memory(cluster.gpu_bytes), prepared.demand, []
    display.say(
        "Estimated memory on each GPU:" if cluster.gpu_bytes else "There is no GPU here. On ones of 80 GB, by estimate:"
    )
    if demand.has_engines:
        on_host.append(f"{memory.engine_host / GIB:,.1f} for each engine")
        display.say(
            f"  engine   {memory.engine / GIB:5.1f} GiB or more ({memory.engine_weights / GIB:.1f} of weights, and "
            f"{memory.engine_cache / GIB:.2f} of cache for each sequence of {prepared.max_seq_len:,} tokens)"
        )
    if demand.has_learner:
        on_host.append(f"{memory.learner_host / GIB:,.1f} for each rank")
        display.say(
            f"  learner  {memory.learner / GIB:5.1f} GiB ({memory.learner_state / GIB:.1f} of weights, optimizer "
            f"and runtime, and {memory.learner_activations / GIB:.1f} of activations)"
        )
    total = host_bytes(demand, memory)
    display.say(f"Estimated host memory beside them: {total / GIB:,.1f} GiB in all ({' and '.join(on_host)})")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def show_placement(prepared: Prepared, placement: Placement, display: Display) -> None:
    engine = "vLLM engine" if placement.backend == "vllm" else "transformers engine"
    counts = {engine: len(placement.of("engine")), "DeepSpeed rank": len(placement.of("learner"))}
    text = " and ".join(_counted(count, role) for role, count in counts.items() if count)
    if servers := placement.of("server"):
        text += f", and {_counted(len(servers), 'more engine')} for users"
    text += f", on {placement.device} in {placement.dtype}"
    if placement.colocation:
        text += ", splitting each GPU's memory" if placement.colocation.mode == "split" else ", taking turns"
    display.say(text)

    demand, correction = prepared.demand, prepared.recipe.algorithm.correction
    if demand.rollout.quantization and demand.has_engines and demand.has_learner:
        remedy = f"the correction {correction.use} accounts for" if correction else "nothing corrects for"
        display.say(f"Engines sample in FP8. Each step shows their gap to the learner, which {remedy}.")
    if demand.rollout.transport == "collective" and placement.colocation and not demand.learner.lora:
        way = "by CUDA IPC" if placement.transport else "through the host"
        display.warn(f"rollout.transport: NCCL cannot join two processes on one GPU, so weights travel {way} instead.")
