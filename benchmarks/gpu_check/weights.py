"""The ways in which weights leave a device."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from benchmarks.gpu_check.report import Report, Skipped, can_import, require
from benchmarks.timing import seconds
from rl.core.errors import TransferFault
from rl.weights import changes
from rl.weights.direct import Direct
from rl.weights.layout import Layout
from rl.weights.rendezvous import Rendezvous
from rl.weights.snapshot import DeviceSnapshot
from rl.weights.transports.collective import Collective, CollectiveTransport, Membership
from rl.weights.transports.ipc import IpcTransport

_CHUNK = 4 << 20
_HOST, _TIMEOUT_S = "127.0.0.1", 120


def deltas(device: torch.device, report: Report) -> None:
    random = np.random.default_rng(0)
    for width in (2, 4):
        old = random.integers(256**width, size=_CHUNK // width, dtype=f"<u{width}")
        steps = random.integers(-3, 4, size=len(old)) * (random.random(len(old)) < 0.035)
        new = old + steps.astype(old.dtype)
        pair = old.view(np.uint8).data, new.view(np.uint8).data
        planes, restored = changes.find(*pair, width, device.type), old.copy()
        require(planes is not None, "no delta was made")
        changes.apply(restored.view(np.uint8).data, planes.tobytes(), width)
        require((restored == new).all(), f"a delta of {width}-byte elements did not restore every bit")
        for place in dict.fromkeys((device.type, "cpu")):
            taken = min(seconds(lambda: changes.find(*pair, width, place), device) for _ in range(5))  # noqa: B023
            report.figures[f"GB/s on {place}, width {width}"] = rate = _CHUNK / taken / 1e9
            report.say(f"{width}-byte elements with 3% changed: exact, and compared at {rate:.1f} GB/s on {place}")
    if not can_import("zstandard"):
        report.say("Their compression was left out, because zstandard cannot be imported.")
        return
    from rl.weights import delta

    coded, restored = delta.encode(*pair, width, device.type), old.copy()
    delta.apply(restored.view(np.uint8).data, coded, width)
    require((restored == new).all(), "a compressed delta did not restore every bit")
    report.say(f"The last of those, compressed: {_CHUNK / len(coded):.0f} times fewer bytes")


def _offer(device: torch.device) -> tuple[Layout, DeviceSnapshot]:
    side = 4096 if device.type == "cuda" else 100
    layout = Layout.of([(f"tensor-{index}", (side, side + index)) for index in range(32)], torch.bfloat16)
    snapshot = DeviceSnapshot(list(layout.slots), device.type)
    for index, slot in enumerate(layout.slots):
        slot.view(snapshot.buffer).fill_(index)
    return layout, snapshot


def _take(source: Direct, device: torch.device) -> float | str:
    """In an engine's place. Returns the seconds that it took, or what went wrong."""
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    found = {}
    try:
        taken = seconds(lambda: found.update(source.tensors()), device)
    except TransferFault as fault:
        return fault.cause
    is_right = all((found[slot.name] == index).all() for index, slot in enumerate(source.layout.slots))
    return taken if is_right else "a tensor has the wrong values"


def _engine() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _show_rate(report: Report, layout: Layout, outcomes: list[float | str]) -> None:
    for outcome in outcomes:
        require(isinstance(outcome, float), f"the transfer failed: {outcome}")
    report.figures["GB/s"] = rate = layout.size / float(outcomes[-1]) / 1e9
    report.say(f"{layout.size / 1e6:,.0f} MB reached another process, verified, at {rate:,.1f} GB/s")


def ipc(device: torch.device, report: Report) -> None:
    """CUDA IPC, or shared memory on a CPU."""
    layout, snapshot = _offer(device)
    source = Direct(layout, (snapshot.share(IpcTransport().offer(snapshot)),), IpcTransport)
    with _engine() as engine:
        _show_rate(report, layout, [engine.submit(_take, source, device).result(_TIMEOUT_S) for _ in range(3)])
        snapshot.buffer[12345] ^= 1
        snapshot.share()  # Waits for the device.
        outcome = engine.submit(_take, source, device).result(_TIMEOUT_S)
    require("checksum" in str(outcome), "a flipped bit went unnoticed")
    report.say("A flipped bit was caught")


def broadcast(device: torch.device, report: Report) -> None:
    """NCCL between two GPUs, or gloo on a CPU."""
    layout, snapshot = _offer(device)
    at = Rendezvous.open(_HOST)
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        alone = Collective(Membership(at, 0, 1, "cuda", _TIMEOUT_S, _HOST))
        alone.finish(alone.start(snapshot.buckets()[0]))
        raise Skipped("NCCL works in a group of one. A transfer needs two GPUs.")
    ticket = Membership(at, 1, 2, device.type, _TIMEOUT_S, _HOST)
    source = Direct(layout, (snapshot.share(ticket),), CollectiveTransport)
    with _engine() as engine:
        taking = [engine.submit(_take, source, torch.device(device.type, 1)) for _ in range(2)]
        group = Collective(Membership(at, 0, 2, device.type, _TIMEOUT_S, _HOST))
        for bucket in snapshot.buckets() * 2:
            group.finish(group.start(bucket))
        _show_rate(report, layout, [outcome.result(_TIMEOUT_S) for outcome in taking])
