"""Choosing devices, dtype and threads, and what each actor reserves. Pure: it only reads resources."""

import importlib.util
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rl.config.placed import Placed
from rl.config.rollout import RolloutConfig
from rl.core.errors import UserError
from rl.core.plugins import Plugin
from rl.learner.memory import Estimate
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.colocation import Colocation, choose_colocation
from rl.orchestrator.demand import Demand

Resources = dict[str, float]
Role = Literal["engine", "learner", "env", "grader", "frozen", "server", "writer"]

_WORKER_CPUS = 0.05  # They mostly wait, and a fraction lets a whole run fit on two cores.
_COUNT_KEYS = "rollout.engines, rollout.tensor_parallel or learner.ranks"


@dataclass(frozen=True)
class ActorSpec:
    """One actor's reservation, within a bundle of the run's placement group."""

    role: Role
    index: int
    resources: Resources
    bundle: int
    threads: int = 1

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"


@dataclass(frozen=True)
class Placement:
    """A stage's actors, with the device and the engine that they use."""

    device: str
    dtype: str
    backend: Literal["vllm", "transformers"]
    specs: tuple[ActorSpec, ...]
    colocation: Colocation | None = None
    alternating: bool = False
    """Whether only one process computes at a time."""
    transport: Plugin | None = None
    """The plugin through which engines take weights, if ZeroMQ is only the fallback."""
    ranks_apart: "Placement | None" = None
    """For a cluster that is too busy to give the learner whole nodes: the same, with a bundle for each rank."""

    @property
    def bundles(self) -> list[Resources]:
        bundles: dict[int, Counter[str]] = {}
        for spec in self.specs:
            bundles.setdefault(spec.bundle, Counter()).update(spec.resources)
        return [dict(bundles[index]) for index in sorted(bundles)]

    def engine(self, index: int, role: Role = "engine") -> ActorSpec:
        """Beyond those that were planned, it is one like the first, outside the reservation."""
        specs = self.of(role)
        return specs[index] if index < len(specs) else replace(specs[0], index=index)

    def of(self, role: Role) -> list[ActorSpec]:
        return [spec for spec in self.specs if spec.role == role]


def place_actors(demand: Demand, cluster: Cluster, memory: Estimate | None = None) -> Placement:
    """Raises a `UserError` with the numbers if the cluster cannot hold the run."""
    device, dtype = choose_device(demand.device, demand.dtype, cluster)
    backend = choose_backend(demand.rollout, cluster.is_local, cluster.is_described)
    require_supported(demand, device, dtype, backend)
    if cluster.is_local:
        return _place_in_one_process(demand, cluster, memory, Placement(device, dtype, backend, ()))

    rollout, learner = demand.rollout, demand.learner
    gpus = sum(node.get("GPU", 0) for node in cluster.nodes)
    gpus -= sum(frozen.tensor_parallel for frozen in demand.frozen.values()) + demand.servers * rollout.tensor_parallel
    colocation = choose_colocation(demand, gpus if device == "cuda" else 0, cluster.gpu_bytes, memory)
    specs = _actor_specs(demand, device, bool(colocation), cluster)
    is_synchronous = rollout.max_staleness == 0 and rollout.engines == learner.ranks == 1
    alternating = is_synchronous and not demand.frozen and not demand.servers
    placement = Placement(device, dtype, backend, specs, colocation, alternating, _transport(demand, colocation))
    _require_room(placement, cluster)
    if device == "cuda" and not colocation:
        return _with_ranks_together(placement, cluster)
    return placement


def require_supported(demand: Demand, device: str, dtype: str, backend: str) -> None:
    rollout, has_lora = demand.rollout, bool(demand.learner.lora)
    is_vllm_on_gpus = (device, backend) == ("cuda", "vllm")
    if rollout.tensor_parallel > 1 and not is_vllm_on_gpus:
        raise UserError(
            f"rollout.tensor_parallel is {rollout.tensor_parallel}, which needs vLLM on GPUs, but this run "
            f"would use {backend} on {device}.\nSet it to 1, or run on a cluster with GPUs."
        )
    if not demand.has_engines:
        return
    if has_lora and is_vllm_on_gpus and dtype == "float32":
        raise UserError("learner.lora: on GPUs, vLLM has no adapters in float32.\nSet dtype=bfloat16.")
    if rollout.quantization and not (is_vllm_on_gpus and dtype == "bfloat16"):
        raise UserError(
            f"rollout.quantization is {rollout.quantization}, which needs vLLM on GPUs in bfloat16, but this run "
            f"would use {backend} on {device} in {dtype}.\nRemove it, or run on a cluster with GPUs."
        )


def _actor_specs(demand: Demand, device: str, is_colocated: bool, cluster: Cluster) -> tuple[ActorSpec, ...]:
    rollout, learner = demand.rollout, demand.learner
    whole_gpu = 1.0 if device == "cuda" else 0.0
    gpu = whole_gpu / 2 if is_colocated else whole_gpu
    specs: list[ActorSpec] = []

    def place(role: Role, count: int, resources: Resources, threads: int = 1, beside: int | None = None) -> None:
        first = max((spec.bundle + 1 for spec in specs), default=0) if beside is None else beside
        specs.extend(ActorSpec(role, index, resources, first + index, threads) for index in range(count))

    if demand.has_learner:
        place("learner", learner.ranks, _resources(learner, gpu), _threads(learner, learner.ranks, device, cluster))
    if demand.has_engines:
        resources = _resources(rollout, gpu * rollout.tensor_parallel)
        threads = _threads(rollout, rollout.engines, device, cluster)
        place("engine", rollout.engines, resources, threads, beside=0 if is_colocated else None)
        place("env", rollout.env_workers, {"CPU": _WORKER_CPUS})
        place("grader", demand.graders, {"CPU": _WORKER_CPUS})
    if demand.servers:
        resources = _resources(rollout, whole_gpu * rollout.tensor_parallel)
        place("server", demand.servers, resources, _threads(rollout, demand.servers, device, cluster))
    for index, frozen in enumerate(demand.frozen.values()):
        resources = _resources(frozen, whole_gpu * frozen.tensor_parallel)
        specs.append(ActorSpec("frozen", index, resources, specs[-1].bundle + 1, _threads(frozen, 1, device, cluster)))
    return tuple(specs)


def _place_in_one_process(demand: Demand, cluster: Cluster, memory: Estimate | None, base: Placement) -> Placement:
    """Nothing is reserved. With a GPU, every actor uses the first."""
    if demand.has_learner and demand.learner.ranks > 1:
        raise UserError(
            f"learner.ranks is {demand.learner.ranks}, but under runtime: local there is one process.\n"
            "Set runtime=ray. Or use learner.ranks=1 without sequence or expert parallelism, for the same gradient."
        )
    specs = _actor_specs(demand, base.device, False, cluster)
    engines = sum(spec.role in ("engine", "server", "frozen") for spec in specs)
    if base.backend == "vllm" and (engines > 1 or demand.rollout.tensor_parallel > 1):
        raise UserError(
            "rollout.backend is vllm, of which runtime: local can hold one engine on one device, "
            "but this run needs more.\nAdd rollout.backend=transformers, or use runtime=ray."
        )
    colocation = None
    if (base.device, base.backend) == ("cuda", "vllm"):
        colocation = choose_colocation(replace(demand, share_gpu="split"), 1, cluster.gpu_bytes, memory)
    # NCCL and CUDA IPC each need two processes.
    return replace(base, specs=specs, colocation=colocation, transport=_users_transport(demand))


def _users_transport(demand: Demand) -> Plugin | None:
    transport = demand.rollout.transport
    if isinstance(transport, str) or not (demand.has_engines and demand.has_learner):
        return None
    return transport.plugin


def _transport(demand: Demand, colocation: Colocation | None) -> Plugin | None:
    if not isinstance(demand.rollout.transport, str):
        return _users_transport(demand)
    if not (demand.has_engines and demand.has_learner and demand.may_snapshot_on_gpu):
        return None
    if colocation:  # NCCL cannot join two processes on one GPU, and an engine can map only its own GPU's memory.
        return Plugin("transport", "ipc") if demand.learner.ranks == 1 else None
    return Plugin("transport", "collective") if demand.rollout.transport == "collective" else None


def _with_ranks_together(placement: Placement, cluster: Cluster) -> Placement:
    """Ranks exchange data at every layer, so they go on as few nodes as leave room for the other actors.

    Ray keeps a bundle on one node, and promises nothing about two.
    """
    ranks, others = placement.of("learner"), [spec for spec in placement.specs if spec.role != "learner"]
    if len(ranks) < 2:
        return placement
    need = ranks[0].resources
    places = sorted(
        (min(int(node.get(k, 0) / v + 1e-6) for k, v in need.items()) for node in cluster.nodes), reverse=True
    )
    for most in range(min(places[0], len(ranks)), 1, -1):
        nodes = [node for node, count in enumerate(places) for _ in range(min(count, most))][: len(ranks)]
        if len(nodes) < len(ranks):
            break
        specs = [replace(spec, bundle=node) for spec, node in zip(ranks, nodes, strict=True)]
        specs += [replace(spec, bundle=spec.bundle - len(ranks) + nodes[-1] + 1) for spec in others]
        together = replace(placement, specs=tuple(specs), ranks_apart=placement)
        if _homeless(together, cluster) is None:
            return together
    return placement


def choose_device(device: str, dtype: str, cluster: Cluster) -> tuple[str, str]:
    """What the recipe's `device` and `dtype` come to on this cluster."""
    if device == "auto":
        device = "cuda" if any(node.get("GPU") for node in cluster.nodes) else "cpu"
    if dtype not in ("auto", "fastest"):
        return device, dtype
    is_fast = device == "cuda" or (dtype == "fastest" and has_bfloat16_products())
    return device, "bfloat16" if is_fast else "float32"


def has_bfloat16_products() -> bool:
    """Whether this machine's processor has instructions for them. Without those they are slower than float32."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return not {"amx_bf16", "avx512_bf16", "bf16"}.isdisjoint(flags)


def choose_backend(
    rollout: RolloutConfig, is_local: bool = False, assume_vllm: bool = False
) -> Literal["vllm", "transformers"]:
    installed = assume_vllm or importlib.util.find_spec("vllm") is not None
    if rollout.backend == "vllm" and not installed:
        raise UserError(
            "rollout.backend is vllm, which is not installed.\n"
            "Install it (docs/install.md), or set rollout.backend=transformers."
        )
    if rollout.backend != "auto":
        return rollout.backend
    # vLLM takes half a minute to start, and changes much in the process that it runs in.
    return "vllm" if installed and not is_local else "transformers"


def _resources(role: Placed, gpus: float) -> Resources:
    # Ray takes fractions only below one.
    cpus = role.cpus if role.cpus <= 1 else float(round(role.cpus))
    return {name: amount for name, amount in {"CPU": cpus, "GPU": gpus, **role.resources}.items() if amount}


def _threads(role: Placed, count: int, device: str, cluster: Cluster) -> int:
    """On CPUs each side may use every core: sampling and training come in bursts, and fill each other's gaps."""
    cores = [int(node["CPU"]) for node in cluster.nodes if node.get("CPU")] or [1]
    share = max(1, min(min(cores), sum(cores) // count))
    return role.threads or (share if device == "cpu" else min(share, 4))


def _require_room(placement: Placement, cluster: Cluster) -> None:
    place = "this machine" if cluster.embedded else "the cluster"
    for name in sorted({name for bundle in placement.bundles for name in bundle}, key=lambda name: name != "GPU"):
        need = sum(bundle.get(name, 0) for bundle in placement.bundles)
        have = sum(node.get(name, 0) for node in cluster.nodes)
        if need > have + 1e-6:
            uses = Counter((spec.role, spec.resources[name]) for spec in placement.specs if name in spec.resources)
            parts = ", ".join(f"{count} {role} x {amount:g}" for (role, amount), count in uses.items())
            raise UserError(
                f"The run needs {need:g} {name} ({parts}), but {place} has {have:g}.\n"
                f"Lower {_COUNT_KEYS}, or run on a cluster with more."
            )
    if homeless := _homeless(placement, cluster):
        bundle, free = homeless
        left = "; ".join(_show({name: node.get(name, 0) for name in bundle}) for node in free)
        raise UserError(
            f"An actor needs {_show(bundle)} on one node, but beside the others the nodes have: {left}.\n"
            f"Lower {_COUNT_KEYS}, or use larger nodes."
        )


def _homeless(placement: Placement, cluster: Cluster) -> tuple[Resources, list[Resources]] | None:
    """A bundle that no node has room for, and what the nodes have left by then."""
    free = [dict(node) for node in cluster.nodes]
    for bundle in sorted(placement.bundles, key=lambda bundle: (-len(bundle), -bundle.get("GPU", 0))):
        node = next((n for n in free if all(n.get(k, 0) + 1e-6 >= v for k, v in bundle.items())), None)
        if node is None:
            return bundle, free
        node.update({name: node[name] - amount for name, amount in bundle.items()})
    return None


def _show(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
