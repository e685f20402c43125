"""Reserving a run's resources on Ray, and starting its actors there."""

import asyncio
import functools
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.experimental import get_local_object_locations
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rl.core.errors import UserError
from rl.core.secrets import hidden
from rl.orchestrator import actors
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.placement import ActorSpec, Placement
from rl.orchestrator.runtime.actor import Actor, ObjectLost
from rl.orchestrator.runtime.ray.process import RaySetup

_RESERVE_TIMEOUT_S = 120
_TOGETHER_TIMEOUT_S = 30
_MAX_CALLS = 100_000  # The scheduler is what bounds the groups in flight.


@dataclass
class RayActor(Actor):
    """A handle of Ray's, whose errors become ours."""

    name: str
    handle: Any
    log: Path

    async def _invoke(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return await self._result(getattr(self.handle, method).remote(*arguments))

    async def _invoke_storing(self, method: str, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        stored, result = getattr(self.handle, method).options(num_returns=2).remote(*arguments)
        return stored, await self._result(result)

    async def _result(self, pending: ray.ObjectRef) -> Any:
        try:
            return await pending
        except ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
            if isinstance(cause, ray.exceptions.ObjectLostError):
                raise ObjectLost(f"{self.name} needed episodes that were lost with their node.") from error
            if isinstance(error, ray.exceptions.RayTaskError):
                raise self._failed(cause) from error
            raise self._died(_cause_of_death(error)) from error


def _cause_of_death(error: Exception) -> str:
    """Ray's own account is a page long, and is in the driver's log."""
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "NODE_OUT_OF_MEMORY" in str(error):
        return "its node ran out of memory"
    if "SYSTEM_ERROR" in str(error):
        return "it crashed, or was killed, as for lack of memory"
    return str(error).strip().splitlines()[-1][:200]


@functools.cache
def _remote(actor_class: type) -> Any:
    """Ray keeps every class that it has wrapped, so wrapping one at each restart would add up."""
    return ray.remote(actor_class)


class RayRuntime:
    """See `Runtime`."""

    is_one_process = False

    def __init__(self, placement: Placement, cluster: Cluster, logs: Path, passed_on: Sequence[str] = ()) -> None:
        """`passed_on` names the variables of this process that actors need too."""
        self.placement = placement
        self._passed_on = passed_on
        self._cluster = cluster
        self._logs = logs
        self._node = ray.get_runtime_context().get_node_id()
        self.secret = secrets.token_bytes(32)
        # All or nothing, so that two runs on one cluster cannot each hold half of what they need.
        self._group = placement_group(placement.bundles, strategy="PACK")

    async def reserve(self, warn: Callable[[str], None]) -> None:
        if self.placement.ranks_apart and not await self._is_reserved_within(_TOGETHER_TIMEOUT_S):
            warn("Other jobs leave too little of any node for the learner, so its ranks may talk over the network.")
            remove_placement_group(self._group)
            self.placement = self.placement.ranks_apart
            self._group = placement_group(self.placement.bundles, strategy="PACK")
        if not await self._is_reserved_within(_RESERVE_TIMEOUT_S):
            free = ray.available_resources()
            need = {name: sum(b.get(name, 0) for b in self.placement.bundles) for name in ("GPU", "CPU")}
            raise UserError(
                f"The run needs {need['GPU']:g} GPU and {need['CPU']:g} CPU, but after {_RESERVE_TIMEOUT_S} s "
                f"only {free.get('GPU', 0):g} GPU and {free.get('CPU', 0):g} CPU are free.\n"
                "Wait for other jobs to end, or ask for less."
            )

    async def _is_reserved_within(self, timeout_s: float) -> bool:
        try:
            async with asyncio.timeout(timeout_s):
                await self._group.ready()
        except TimeoutError:
            return False
        return True

    def spawn(self, spec: ActorSpec, again: bool = False) -> Actor:
        """Ray restores a lost node's reservations all or none, so a worker's replacement goes without."""
        is_worker = spec.role in ("env", "grader")
        loose = again and is_worker
        custom = {} if loose else dict(spec.resources)
        options: dict[str, Any] = {
            "num_cpus": custom.pop("CPU", 0),
            "num_gpus": custom.pop("GPU", 0),
            "resources": custom,
            "enable_task_events": False,  # Reporting every call to the dashboard costs more than many calls do.
        }
        if not loose and spec in self.placement.specs:
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(self._group, spec.bundle)
        if spec.role == "writer":
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(self._node, soft=False)
        # Only workers and the writer are async. For any other actor, Ray would start that many threads.
        if is_worker or spec.role == "writer":
            options["max_concurrency"] = _MAX_CALLS
        elif spec.role != "learner":  # A thread for each worker's wait, and some for everything else.
            options["max_concurrency"] = 2 * (len(self.placement.of("env")) + len(self.placement.of("grader"))) + 6
        paths = sys.path if self._cluster.embedded else []  # Other nodes have their own.
        setup = RaySetup(self._logs / f"{spec.name}.log", self.secret, self._environment(spec), hidden(), paths)
        actor_class: type = actors.CLASSES[spec.role]
        return RayActor(spec.name, _remote(actor_class).options(**options).remote(setup), setup.log)

    def put(self, value: Any) -> Any:
        return ray.put(value)

    def is_safe(self, handle: Any) -> bool:
        """A small value has no location, because it came with the reply and its owner holds it."""
        location = get_local_object_locations([handle]).get(handle)
        return location is not None and set(location["node_ids"]) <= {self._node}

    def kill(self, actor: Actor) -> None:
        assert isinstance(actor, RayActor)
        ray.kill(actor.handle)

    def _environment(self, spec: ActorSpec) -> dict[str, str]:
        variables = {name: os.environ[name] for name in self._passed_on} | {
            "OMP_NUM_THREADS": str(spec.threads),
            "MKL_NUM_THREADS": str(spec.threads),
            "TOKENIZERS_PARALLELISM": "false",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        if self.placement.device == "cpu":
            # Where engine and learner compute at once, a waiting thread must soon give its core up.
            variables |= {
                "GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "300000" if self.placement.alternating else "3000"),
                "CUDA_VISIBLE_DEVICES": "",
            }
        if self._cluster.embedded:  # Only Ray's daemons need their private home. Models are in the user's.
            variables["HOME"] = str(Path.home())
        return variables

    def close(self) -> None:
        """Ends every actor in the reservation, and gives that back."""
        remove_placement_group(self._group)
