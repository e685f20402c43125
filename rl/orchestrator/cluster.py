"""The machines that a run has, and their resources."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cluster:
    """`embedded` means that it is this machine alone, and was started for this run."""

    nodes: list[dict[str, float]]
    """Each node's resources, by Ray's names."""
    embedded: bool
    host: str
    """The address of this process's node."""
    gpu_bytes: float | None = None
    """The memory of the smallest GPU, where that can be found."""
    is_local: bool = False
    """Whether actors stay in this process, without Ray."""
    is_described: bool = False
    """Whether the user only described it. It is then taken to have vLLM, whatever is installed here."""


def cluster_address() -> str | None:
    """Ray sets this variable inside a job too."""
    address = os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def has_ray_connection() -> bool:
    """Whether the caller's own script has connected to a cluster, which is then used and left running."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def uses_this_machine(is_local: bool) -> bool:
    """Whether a run's resources are known without connecting to a cluster."""
    return is_local or not (cluster_address() or has_ray_connection())


def this_machine(is_local: bool = False) -> Cluster:
    """What an embedded cluster would have, found without starting one."""
    import torch

    node = {"CPU": _cores(), "GPU": torch.cuda.device_count(), "memory": psutil.virtual_memory().total}
    gpu_bytes = (
        smallest_gpu_bytes() if node["GPU"] else None
    )  # nvidia-smi also lists those that are hidden from this process.
    return Cluster([{name: float(amount) for name, amount in node.items()}], True, "127.0.0.1", gpu_bytes, is_local)


def smallest_gpu_bytes() -> float | None:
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
