"""DeepSpeed and vLLM, where they are installed."""

import functools
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check import engine, speed
from benchmarks.gpu_check.learner import LIMITS, OBJECTIVE, plain_results
from benchmarks.gpu_check.report import Report, Skipped, distance, name_of, needs, require, working_dtype
from benchmarks.synthetic import config_of, random_groups, random_model, useful_flops
from rl.models.files import ModelFiles
from rl.weights.probe import UNTRAINED_LIMIT
from rl.weights.rendezvous import Rendezvous

_LEARNER = ("pydantic", "zmq", "deepspeed", "rl.learner.rank")
_HOST, _SECRET, _TIMEOUT_S = "127.0.0.1", bytes(32), 300
_SETTINGS = ({"zero_stage": 2}, {"zero_stage": 3, "activation_checkpointing": True})


def _spec(folder: str, device: torch.device, **settings: Any) -> Any:
    from rl.config.learner import LearnerConfig
    from rl.learner.rank import LearnerSpec

    config = LearnerConfig(timeout_s=_TIMEOUT_S, **settings)
    return LearnerSpec(ModelFiles(folder), config, device.type, name_of(working_dtype(device)))


def _joined(spec: Any, at: Rendezvous, index: int) -> Any:
    from rl.learner.rank import LearnerRank

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    rank = LearnerRank(_HOST, _SECRET)
    rank.join(spec, at, index)
    return rank


def _batch() -> list[Any]:
    return random_groups(3, 4, 70, 45, config_of("tiny").vocab_size)


def _gradients(specs: list[Any], at: Rendezvous, index: int) -> list[list[Tensor]]:
    """One rank's part in a step under each of the settings."""
    rank, results = _joined(specs[0], at, index), []
    for spec in specs:
        warnings = rank.build(spec)
        require(not warnings, "\n".join(warnings))
        for _ in range(2):  # ZeRO-3 prefetches from its second step on.
            rank.accumulate(_batch(), OBJECTIVE)
            gradients = [rank.sharded.gradient(p).float().cpu().clone() for p in rank.sharded.parameters.values()]
            rank.sharded.step({})
        results.append(gradients)
    return results


def deepspeed_ranks(device: torch.device, report: Report) -> None:
    """On two ranks over NCCL, if there are two GPUs."""
    needs(*_LEARNER)
    ranks, at = 2 if torch.cuda.device_count() > 1 else 1, Rendezvous.open(_HOST)
    model = random_model(config_of("tiny"), device, working_dtype(device), "eager")
    small = {"zero_optimization": {"stage3_param_persistence_threshold": 200}}  # Or nothing would be divided.
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as other:
        model.save_pretrained(folder)
        specs = [_spec(folder, device, ranks=ranks, micro_batch_tokens=300, deepspeed=small, **s) for s in _SETTINGS]
        others = []
        if ranks > 1:  # As Ray would, for the process that starts now. This one has found its GPUs already.
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]
            others.append(other.submit(_gradients, specs, at, 1))
        results = _gradients(specs, at, 0)
        for outcome in others:
            outcome.result(_TIMEOUT_S)
    limit, (_, wanted) = LIMITS[model.dtype], plain_results(model.float(), _batch())
    for settings, found in zip(_SETTINGS, results, strict=True):
        report.within(f"gradient under ZeRO-{settings['zero_stage']}, ranks: {ranks}", distance(found, wanted), limit)


def deepspeed_speed(device: torch.device, report: Report) -> None:
    """The real learner with GRPO's loss, and an update's way to an engine's staging buffer."""
    needs(*_LEARNER)
    from rl.algorithms.objective import PolicyObjective
    from rl.core.plugins import Plugin
    from rl.weights.manifest import WeightManifest
    from rl.weights.receiver import Receiver

    config, tokens = config_of("Qwen3-0.6B" if device.type == "cuda" else "tiny"), speed.tokens_on(device)
    model, batches = random_model(config, device, working_dtype(device)), speed.batches(tokens, config.vocab_size)
    flops = {name: useful_flops(model, sequences) for name, sequences in batches.items()}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        del model
        spec = _spec(folder, device, micro_batch_tokens=tokens)
        rank = _joined(spec, Rendezvous.open(_HOST), 0)
        warnings = rank.build(spec)
    require(not warnings, "\n".join(warnings))
    watch, grpo = speed.Stopwatch(device, report), PolicyObjective(Plugin("loss", "rl.algorithms.losses:clipped"))
    for name, sequences in batches.items():
        step = functools.partial(rank.update, sequences, grpo, {"policy": 1e-6})
        watch.time(name, step, flops[name], speed.estimated_bytes(config, spec.dtype, tokens))
    watch.top_kernels(step)

    receiver, published = Receiver(_SECRET), []
    for version in range(3):  # The first two allocate memory.
        step()
        publishing = speed.seconds(lambda: published.append(rank.publish()), device)
        layout, part = published[-1]
        fetching = speed.seconds(functools.partial(receiver.fetch, WeightManifest(version, layout, (part,))), device)
    report.say(
        f"{layout.size / 1e6:,.0f} MB: published in {publishing:.2f} s, fetched and verified in {fetching:.2f} s"
    )


def _vllm(device: torch.device, report: Report, limit: float | None = None, **settings: Any) -> None:
    needs("pydantic", "zmq", "vllm")
    from rl.engine.vllm_backend import VllmBackend

    with engine.saved_model(device, "vllm", gpu_share=0.2, sleeps=True, **settings) as (model, spec):
        backend = VllmBackend(spec, [])
        report.say(backend.describe())
        engine.check_updates(backend, model, report, limit)


def vllm_engine(device: torch.device, report: Report) -> None:
    """With tensor parallelism, if there are two GPUs."""
    _vllm(device, report, float32_logits=True, tensor_parallel=2 if torch.cuda.device_count() > 1 else 1)


def vllm_fp8(device: torch.device, report: Report) -> None:
    if device.type != "cuda":
        raise Skipped("FP8 needs a GPU.")
    _vllm(device, report, UNTRAINED_LIMIT, quantization="fp8")
