"""Choosing devices, dtype and threads, and what each actor reserves. Pure: it only reads resources."""

import importlib.util
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rl.config.recipe import Placed, Recipe
from rl.core.errors import UserError
from rl.learner.memory import Estimate
from rl.orchestrator.colocation import Colocation, choose_colocation
from rl.orchestrator.runtime.ray.cluster import Cluster

Resources = dict[str, float]
Role = Literal["engine", "learner", "env", "grader", "frozen", "server"]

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
    device: str
    dtype: str
    backend: Literal["vllm", "transformers"]
    specs: tuple[ActorSpec, ...]
    colocation: Colocation | None = None
    alternating: bool = False
    """Whether only one process computes at a time."""
    direct: Literal["broadcast", "ipc"] | None = None
    """How engines take weights straight from the learner's devices, if they do."""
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


def place_actors(recipe: Recipe, cluster: Cluster, memory: Estimate | None = None) -> Placement:
    """Raises a `UserError` with the numbers if the cluster cannot hold the run."""
    gpus = sum(node.get("GPU", 0) for node in cluster.nodes)
    device, dtype = choose_device(recipe, cluster)
    rollout, learner, backend = recipe.rollout, recipe.learner, choose_backend(recipe)
    if rollout.tensor_parallel > 1 and (device, backend) != ("cuda", "vllm"):
        raise UserError(
            f"rollout.tensor_parallel is {rollout.tensor_parallel}, which needs vLLM on GPUs, but this run "
            f"would use {backend} on {device}.\nSet it to 1, or run on a cluster with GPUs."
        )
    if learner.lora and recipe.envs and (device, backend, dtype) == ("cuda", "vllm", "float32"):
        raise UserError("learner.lora: on GPUs, vLLM has no adapters in float32.\nSet dtype=bfloat16.")
    if rollout.quantization and recipe.envs and (device, backend, dtype) != ("cuda", "vllm", "bfloat16"):
        raise UserError(
            f"rollout.quantization is {rollout.quantization}, which needs vLLM on GPUs in bfloat16, but this run "
            f"would use {backend} on {device} in {dtype}.\nRemove it, or run on a cluster with GPUs."
        )
    gpus -= sum(frozen.tensor_parallel for frozen in recipe.local_models.values())
    servers = recipe.serve.engines * recipe.serves
    gpus -= servers * rollout.tensor_parallel
    colocation = choose_colocation(recipe, gpus * (device == "cuda"), cluster.gpu_bytes, memory)
    gpu = 0.0 if device == "cpu" else 0.5 if colocation else 1.0
    specs: list[ActorSpec] = []

    def place(role: Role, count: int, resources: Resources, threads: int = 1, beside: int | None = None) -> None:
        first = max((spec.bundle + 1 for spec in specs), default=0) if beside is None else beside
        specs.extend(ActorSpec(role, index, resources, first + index, threads) for index in range(count))

    place(
        "learner",
        learner.ranks * recipe.has_learner,
        _resources(learner, gpu),
        _threads(learner, learner.ranks, device, cluster),
    )
    if recipe.envs:
        resources = _resources(rollout, gpu * rollout.tensor_parallel)
        threads = _threads(rollout, rollout.engines, device, cluster)
        place("engine", rollout.engines, resources, threads, beside=0 if colocation else None)
        place("env", rollout.env_workers, {"CPU": _WORKER_CPUS})
        place("grader", recipe.grading.workers, {"CPU": _WORKER_CPUS})
    if servers:
        resources = _resources(rollout, rollout.tensor_parallel * (device == "cuda"))
        place("server", servers, resources, _threads(rollout, servers, device, cluster))
    for index, frozen in enumerate(recipe.local_models.values()):
        resources = _resources(frozen, frozen.tensor_parallel * (device == "cuda"))
        specs.append(ActorSpec("frozen", index, resources, specs[-1].bundle + 1, _threads(frozen, 1, device, cluster)))
    alternating = rollout.max_staleness == 0 and rollout.engines == learner.ranks == 1 and not recipe.local_models
    placement = Placement(
        device, dtype, backend, tuple(specs), colocation, alternating and not servers, _direct(recipe, colocation)
    )
    _require_room(placement, cluster)
    return _with_ranks_together(placement, cluster) if device == "cuda" and not colocation else placement


def _direct(recipe: Recipe, colocation: Colocation | None) -> Literal["broadcast", "ipc"] | None:
    if not (recipe.envs and recipe.has_learner and recipe.may_snapshot_on_gpu):
        return None
    if colocation:  # NCCL cannot join two processes on one GPU, and an engine can map only its own GPU's memory.
        return "ipc" if recipe.learner.ranks == 1 else None
    return "broadcast" if recipe.rollout.transport == "collective" else None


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


def choose_device(recipe: Recipe, cluster: Cluster) -> tuple[str, str]:
    """The device, and the dtype."""
    found = "cuda" if any(node.get("GPU") for node in cluster.nodes) else "cpu"
    device = found if recipe.device == "auto" else recipe.device
    if recipe.dtype not in ("auto", "fastest"):
        return device, recipe.dtype
    is_fast = device == "cuda" or (recipe.dtype == "fastest" and has_bfloat16_products())
    return device, "bfloat16" if is_fast else "float32"


def has_bfloat16_products() -> bool:
    """Whether this machine's processor has instructions for them. Without those they are slower than float32."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return not {"amx_bf16", "avx512_bf16", "bf16"}.isdisjoint(flags)


def choose_backend(recipe: Recipe) -> Literal["vllm", "transformers"]:
    installed = importlib.util.find_spec("vllm") is not None
    if recipe.rollout.backend == "vllm" and not installed:
        raise UserError(
            "rollout.backend is vllm, which is not installed.\n"
            "Install it (docs/install.md), or set rollout.backend=transformers."
        )
    return "vllm" if installed and recipe.rollout.backend != "transformers" else "transformers"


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
