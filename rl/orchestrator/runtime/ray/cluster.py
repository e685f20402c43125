"""Joining a Ray cluster, or starting a private one that touches loopback only.

Ray reads some of its variables on import, so nothing imports it before `connect`.
"""

import functools
import logging
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rl.core.errors import UserError, describe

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


@dataclass(frozen=True)
class Cluster:
    nodes: list[dict[str, float]]
    """Each node's resources, by Ray's names."""
    embedded: bool
    host: str
    """The address of this process's node."""
    gpu_bytes: float | None = None
    """The memory of the smallest GPU, where that can be found."""


def cluster_address() -> str | None:
    """Ray sets this variable inside a job too."""
    address = os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def this_machine() -> Cluster:
    """What an embedded cluster would have, found without starting one."""
    import torch

    node = {"CPU": _cores(), "GPU": torch.cuda.device_count(), "memory": psutil.virtual_memory().total}
    gpu_bytes = _gpu_bytes() if node["GPU"] else None  # nvidia-smi also lists those that are hidden from this process.
    return Cluster([{name: float(amount) for name, amount in node.items()}], True, "127.0.0.1", gpu_bytes)


def _gpu_bytes() -> float | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    sizes = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout.split()
    return min((int(size) * 2.0**20 for size in sizes if size.isdigit()), default=None)


def _cores() -> int:
    """The cores that this process may use, under its container's quota if it has one."""
    cores, limit = len(os.sched_getaffinity(0)), Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.is_file() else ("max", "1")
    return cores if quota == "max" else max(1, min(cores, int(quota) // int(period)))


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
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


@contextmanager
def connect() -> Iterator[Cluster]:
    with ExitStack() as cleanup:
        if address := cluster_address():
            _join(address)
        else:
            _start_embedded(cleanup)
        import ray

        cleanup.callback(ray.shutdown)
        # Even without `log_to_driver`, Ray prints a page about each worker that dies.
        ray._private.worker.print_to_stdstream = lambda batch, ignore_prefix: log.warning("\n".join(batch["lines"]))
        nodes = [node for node in ray.nodes() if node["Alive"]]
        sizes = []
        for node in [node for node in nodes if node["Resources"].get("GPU")][:8]:
            there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            sizes.append(ray.remote(_gpu_bytes).options(num_cpus=0, scheduling_strategy=there).remote())
        gpu_bytes = min(filter(None, ray.get(sizes, timeout=600)), default=None)
        yield Cluster([node["Resources"] for node in nodes], not address, ray.util.get_node_ip_address(), gpu_bytes)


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


def _start_embedded(cleanup: ExitStack) -> None:
    # Ray's sockets live here, and a socket's path is limited to 107 bytes.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 24 else "/tmp"
    home = Path(tempfile.mkdtemp(prefix="rl-", dir=parent))
    cleanup.callback(shutil.rmtree, home, ignore_errors=True)
    variables = loopback_environment(home)
    cleanup.enter_context(_environment({k: v for k, v in variables.items() if k != "HOME"} | _QUIET))
    import ray

    node = this_machine().nodes[0]
    descendants: list[psutil.Process] = []
    earlier = psutil.Process().children(recursive=True)
    cleanup.callback(_reap, descendants)
    with _environment({"HOME": variables["HOME"]}), _own_process_groups():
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
    cleanup.callback(ray.shutdown)
    # Listed before the shutdown, since afterwards the raylet's children have another parent.
    cleanup.callback(lambda: descendants.extend(set(psutil.Process().children(recursive=True)) - set(earlier)))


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
    psutil.wait_procs(processes, timeout=3)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
