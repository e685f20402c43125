"""What the orchestrator needs from whatever runs its actors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from rl.orchestrator.cluster import Cluster, this_machine
from rl.orchestrator.placement import ActorSpec, Placement
from rl.orchestrator.runtime.actor import Actor


class Runtime(Protocol):
    """Runs one stage's actors. They are called through the `Actor` that `spawn` gives."""

    placement: Placement
    secret: bytes
    """Signs requests for weights."""
    is_one_process: bool

    async def reserve(self, warn: Callable[[str], None]) -> None:
        """Waits for the placement's resources. It may settle for another `placement`, with a warning."""

    def spawn(self, spec: ActorSpec, again: bool = False) -> Actor:
        """`again` says that it replaces one that was lost. A writer is started on this process's node."""

    def put(self, value: Any) -> Any:
        """An argument that stands for `value`, and is stored once however many actors get it."""

    def is_safe(self, handle: Any) -> bool:
        """Whether a value that `Actor.call_storing` has just stored would survive the loss of any other node."""

    def kill(self, actor: Actor) -> None:
        """Its calls, also those in progress, raise `ActorLost`."""

    def close(self) -> None:
        """Ends every actor, and gives the resources back."""


@contextmanager
def connect(is_local: bool) -> Iterator[Cluster]:
    if is_local:
        yield this_machine(is_local=True)
        return
    from rl.orchestrator.runtime.ray.cluster import connect_to_ray

    with connect_to_ray() as cluster:
        yield cluster


def new_runtime(cluster: Cluster, placement: Placement, logs: Path, passed_on: Sequence[str] = ()) -> Runtime:
    """`passed_on` names the variables of this process that actors need too."""
    if cluster.is_local:
        from rl.orchestrator.runtime.local import LocalRuntime

        return LocalRuntime(placement, logs)
    from rl.orchestrator.runtime.ray.runtime import RayRuntime

    return RayRuntime(placement, cluster, logs, passed_on)
