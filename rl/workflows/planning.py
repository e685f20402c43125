"""Telling the user where a run's actors will go, and how much memory they will need."""

from dataclasses import replace

from rl.core.errors import UserError
from rl.learner.memory import ASSUMED_GPU_BYTES, GIB, Estimate
from rl.methods.common.parallel_checks import require_sequence_parallel
from rl.models.families import family_of
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.placement import Placement, place_actors
from rl.runs.monitoring.display import Display
from rl.trainer.prepared import Prepared
from rl.workflows.sizing.needs import Need, engine_room, frozen_needs, needs_of

_REMEDY = "`rl check --plan` proposes settings that fit."


def checked_placement(prepared: Prepared, cluster: Cluster, display: Display) -> Placement:
    """Warns if the actors may not fit into memory."""
    placement = place_stage(prepared, cluster, display)
    for text in known_shortfalls(prepared, cluster, placement):
        display.warn(f"{text} {_REMEDY}")
    return placement


def known_shortfalls(prepared: Prepared, cluster: Cluster, placement: Placement) -> list[str]:
    """None unless the stage runs on GPUs that tell their size."""
    return shortfalls(prepared, cluster, placement) if placement.device == "cuda" and cluster.gpu_bytes else []


def warn_for_assumed_gpus(prepared: Prepared, cluster: Cluster, display: Display) -> None:
    """Where no GPU tells its size, a recipe that is not meant for CPUs is judged for the commonest large card."""
    if cluster.gpu_bytes or prepared.recipe.device == "cpu":
        return
    for need in stage_needs(prepared, ASSUMED_GPU_BYTES, prepared.recipe.share_gpu):
        if not need.fits(ASSUMED_GPU_BYTES):
            display.warn(
                f"{need.shortfall(ASSUMED_GPU_BYTES)} "
                "With your count and kind of GPUs, `rl check --plan --gpus 8xH100` proposes settings that fit."
            )


def stage_needs(prepared: Prepared, gpu_bytes: float, sharing: str) -> list[Need]:
    demand = prepared.demand
    own = needs_of(demand, prepared.memory(gpu_bytes), sharing)
    return own + frozen_needs(demand, prepared.workload.dtype, gpu_bytes)


def sharing_in(placement: Placement) -> str:
    return placement.colocation.mode if placement.colocation else "never"


def shortfalls(prepared: Prepared, cluster: Cluster, placement: Placement) -> list[str]:
    """A sentence for each role whose estimate exceeds its GPU, and one if the hosts' memory is exceeded."""
    gpu_bytes = cluster.gpu_bytes or ASSUMED_GPU_BYTES
    needs = stage_needs(prepared, gpu_bytes, sharing_in(placement))
    texts = [need.shortfall(gpu_bytes) for need in needs if not need.fits(gpu_bytes)]
    on_hosts = prepared.demand.host_bytes(prepared.memory(gpu_bytes))
    have = sum(node.get("memory", 0) for node in cluster.nodes)
    if on_hosts > have > 0:
        texts.append(
            f"By estimate the run needs {on_hosts / GIB:,.0f} GiB of host memory, but there are {have / GIB:,.0f}. "
            "Use fewer rollout.engines with more tensor_parallel, or learner.lora, or more nodes."
        )
    return texts


def place_stage(prepared: Prepared, cluster: Cluster, display: Display) -> Placement:
    """Raises if the stage cannot start on this cluster, whatever the memory of its GPUs."""
    workload = prepared.workload
    # The policy was checked before the data was read. These are known only since.
    for role, shape in {"the teacher": workload.reference, "the critic": workload.critic}.items():
        if shape:
            require_sequence_parallel(shape, prepared.recipe.learner.sequence_parallel, role)
    return _place_on_working_backend(prepared, cluster, prepared.memory(cluster.gpu_bytes), display)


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


def show_memory(prepared: Prepared, cluster: Cluster, display: Display, placement: Placement | None = None) -> None:
    """With a `placement`, it also tells how many sequences an engine's cache has room for."""
    gpu_bytes, demand, on_host = cluster.gpu_bytes or ASSUMED_GPU_BYTES, prepared.demand, []
    memory = prepared.memory(gpu_bytes)
    display.say(
        "Estimated memory on each GPU:" if cluster.gpu_bytes else "There is no GPU here. On ones of 80 GB, by estimate:"
    )
    if demand.has_engines:
        on_host.append(f"{memory.engine_host / GIB:,.1f} for each engine")
        room = ""
        if placement and memory.engine_cache:
            sequences = engine_room(demand, memory, gpu_bytes, sharing_in(placement)) // memory.engine_cache
            room = f", with room for {sequences:,.0f}"
        display.say(
            f"  engine   {memory.engine / GIB:5.1f} GiB or more ({memory.engine_memory.weights / GIB:.1f} of weights, "
            f"and {memory.engine_cache / GIB:.2f} of cache for each sequence of {prepared.max_seq_len:,} tokens{room})"
        )
    if demand.has_learner:
        on_host.append(f"{memory.learner_host / GIB:,.1f} for each rank")
        display.say(
            f"  learner  {memory.learner / GIB:5.1f} GiB ({memory.learner_state / GIB:.1f} of weights, optimizer "
            f"and runtime, and {memory.learner_activations / GIB:.1f} of activations)"
        )
    for need in frozen_needs(demand, prepared.workload.dtype, gpu_bytes):
        display.say(f"  frozen   {need.bytes / GIB:5.1f} GiB or more ({need.role})")
    total = demand.host_bytes(memory)
    display.say(f"Estimated host memory beside them: {total / GIB:,.1f} GiB in all ({' and '.join(on_host)})")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def show_placement(prepared: Prepared, placement: Placement, display: Display) -> None:
    engine = "vLLM engine" if placement.backend == "vllm" else "transformers engine"
    counts = {engine: len(placement.of("engine")), "DeepSpeed rank": len(placement.of("learner"))}
    text = " and ".join(counted(count, role) for role, count in counts.items() if count)
    if servers := placement.of("server"):
        text += f", and {counted(len(servers), 'more engine')} for users"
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
