"""Timing work on a CPU or a GPU. This needs only torch."""

import itertools
import resource
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def matmul_peak(size: int, device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second, of the fastest of nine products of random square matrices."""
    square = torch.randn((size, size), device=device, dtype=dtype)
    return 2 * size**3 / min(seconds(lambda: square @ square, device) for _ in range(9))


def peak_bytes(device: torch.device) -> int:
    """Of torch's tensors on a GPU, and otherwise of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_allocated(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes of tensors that `work` holds at once, beyond those that were there before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in changes))
