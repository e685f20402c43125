"""Joining a Ray cluster, or starting a private one that touches loopback only.

Ray reads some of its variables on import, so nothing imports it before `connect_to_ray`.
"""

import functools
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from rl.core.environment import environment
from rl.core.errors import RunError, UserError, describe
from rl.orchestrator.cluster import Cluster, cluster_address, has_ray_connection, smallest_gpu_bytes, this_machine

log = logging.getLogger(__name__)

# Nobody reads a private cluster's statistics, and on a CPU each of its wake-ups stalls all of an engine's threads.
_QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_worker_niceness": "0",
}


_START_TRIES = 3


@functools.cache
def _token() -> str:
    """Ray reads its token once in a process, and a script may start one cluster after another."""
    return secrets.token_hex(32)


def loopback_environment(home: Path) -> dict[str, str]:
    """Variables under which Ray's daemons listen on, and contact, nothing but loopback.

    Ray asks cloud metadata addresses where it runs unless `~/ray_bootstrap_config.yaml` exists, so the
    daemons get a home of their own that holds one.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _token(),
    }


@contextmanager
def connect_to_ray() -> Iterator[Cluster]:
    with ExitStack() as cleanup:
        address, is_callers = cluster_address(), has_ray_connection()
        if address and not is_callers:
            _join(address)
        elif not is_callers:
            cleanup.enter_context(_start_patiently())
        import ray

        if not is_callers:
            cleanup.callback(ray.shutdown)
        # Even without `log_to_driver`, Ray prints a page about each worker that dies.
        ray._private.worker.print_to_stdstream = lambda batch, ignore_prefix: log.warning("\n".join(batch["lines"]))
        nodes = [node for node in ray.nodes() if node["Alive"]]
        sizes = []
        for node in [node for node in nodes if node["Resources"].get("GPU")][:8]:
            there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            sizes.append(ray.remote(smallest_gpu_bytes).options(num_cpus=0, scheduling_strategy=there).remote())
        gpu_bytes = min(filter(None, ray.get(sizes, timeout=600)), default=None)
        is_embedded = not address and not is_callers
        yield Cluster([node["Resources"] for node in nodes], is_embedded, ray.util.get_node_ip_address(), gpu_bytes)


def _join(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS is {address}, but `rl` needs the head's own address, such as HOST:6379.\n"
            "From outside the cluster, run: ray job submit --working-dir . -- rl train RECIPE"
        )
    try:
        if port.isdigit():  # Ray itself would retry a dead address for a quarter of an hour.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR, configure_logging=False)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(
            f"RAY_ADDRESS is {address}, but that cluster cannot be joined: {describe(error)}\n"
            "Start it, or unset RAY_ADDRESS to run on this machine alone."
        ) from error


def _start_patiently() -> ExitStack:
    """Ray gives its daemons a fixed 30 s to come up, which a busy machine can miss. Closing the result stops them."""
    for tried in range(1, _START_TRIES + 1):
        try:
            with ExitStack() as cleanup:
                _start_embedded(cleanup)
                return cleanup.pop_all()
        except Exception as error:  # Ray raises a bare `Exception` for this.
            log.warning("Ray did not start (try %d of %d)", tried, _START_TRIES, exc_info=error)
            cause = error
    raise RunError(
        f"Ray did not start in {_START_TRIES} tries: {' '.join(str(cause).split())[:300]}\n"
        "The machine may be too busy, or short of memory or of room in /tmp. Try again, or add runtime=local."
    ) from cause


def _start_embedded(cleanup: ExitStack) -> None:
    # Ray's sockets live here, and a socket's path is limited to 107 bytes.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 24 else "/tmp"
    home = Path(tempfile.mkdtemp(prefix="rl-", dir=parent))
    cleanup.callback(shutil.rmtree, home, ignore_errors=True)
    variables = loopback_environment(home)
    cleanup.enter_context(environment({k: v for k, v in variables.items() if k != "HOME"} | _QUIET))
    import ray

    # A script may have imported Ray before the variable that sets this.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    node = this_machine().nodes[0]
    descendants: list[psutil.Process] = []
    earlier = psutil.Process().children(recursive=True)
    cleanup.callback(_reap, descendants)
    cleanup.callback(ray.shutdown)
    # Listed before the shutdown, since afterwards the raylet's children have another parent.
    cleanup.callback(lambda: descendants.extend(set(psutil.Process().children(recursive=True)) - set(earlier)))
    with environment({"HOME": variables["HOME"]}), _own_process_groups():
        ray.init(
            address="local",
            num_cpus=int(node["CPU"]),
            num_gpus=int(node["GPU"]),
            object_store_memory=int(min(max(node["memory"] / 20, 2**28), 2**34)),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            configure_logging=False,
            _temp_dir=str(home),
        )


@contextmanager
def _own_process_groups() -> Iterator[None]:
    """`timeout` and job schedulers signal a whole process group, and Ray must outlive that for the run to save."""
    from ray._private import services

    popen = services.ConsolePopen
    services.ConsolePopen = functools.partial(subprocess.Popen, process_group=0)
    try:
        yield
    finally:
        services.ConsolePopen = popen


def _reap(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:  # A daemon leads a group, which has what it started after the list was made.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    psutil.wait_procs(processes, timeout=3)
