"""The learner's speed at real shapes, beside a plain transformers step."""

import gc
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_check.learner import tuned
from benchmarks.gpu_check.report import Report, name_of, require, working_dtype
from benchmarks.synthetic import Adam, PolicyGradient, config_of, random_groups, random_model, useful_flops
from benchmarks.timing import matmul_peak, peak_bytes, seconds
from rl.core.sequences import Sequence
from rl.learner.memory import GIB, LOGITS, activation_bytes, training_bytes
from rl.learner.step import Division, accumulate
from rl.weights.naming import skeleton

# Dense bfloat16 FLOPs a second, by NVIDIA's data sheets. MFU is a share of this.
_RATED = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}
_ROUNDS = 3
_TOP_KERNELS = 6


def tokens_on(device: torch.device) -> int:
    return 16384 if device.type == "cuda" else 256


def batches(tokens: int, vocabulary: int) -> dict[str, list[Sequence]]:
    """Each has `tokens` tokens of episodes."""
    return {
        "one sequence": random_groups(1, 1, 1, tokens - 1, vocabulary),
        "8 sequences": random_groups(8, 1, 1, tokens // 8 - 1, vocabulary),
        "8 that share a prompt": random_groups(1, 8, tokens // 16, tokens // 16, vocabulary),
    }


def estimated_bytes(config: Any, dtype: str, tokens: int) -> float:
    """As `rl check` has it for one rank, less the CUDA context, which torch does not count."""
    parameters = sum(parameter.numel() for parameter in skeleton(config).parameters())
    state = getattr(torch, dtype).itemsize + sum(training_bytes(dtype, int(dtype == "bfloat16"), 1))
    return parameters * state + tokens * activation_bytes(config, dtype) + LOGITS


class Stopwatch:
    def __init__(self, device: torch.device, report: Report) -> None:
        self._device, self._report = device, report
        measured = matmul_peak(8192 if device.type == "cuda" else 512, device, working_dtype(device))
        card = torch.cuda.get_device_name() if device.type == "cuda" else ""
        rated = next((flops for name, flops in _RATED.items() if name in card and "NVL" not in card), None)
        self._peak = rated or measured
        basis = f"the rated {rated / 1e12:.0f}" if rated else "that"
        report.say(f"A large matrix product runs at {measured / 1e12:.3g} TFLOP/s. MFU is of {basis}.")

    def time(self, name: str, step: Callable[[], object], flops: float, estimate: float | None = None) -> None:
        device = self._device
        for _ in range(2):  # The first makes the optimizer's state.
            step()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        times = [seconds(step, device) for _ in range(_ROUNDS)]
        speed, mfu, held = tokens_on(device) / median(times), flops / median(times) / self._peak, peak_bytes(device)
        self._report.figures[name] = {"tokens/s": speed, "mfu": mfu, "seconds": times, "peak bytes": held}
        against = f" (estimate {estimate / GIB:.1f})" if estimate else ""
        self._report.say(f"{name:42}{speed:9,.0f} tokens/s  MFU {mfu:5.1%}  peak {held / GIB:4.1f} GiB{against}")

    def top_kernels(self, step: Callable[[], object]) -> None:
        on_gpu = self._device.type == "cuda"
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            seconds(step, self._device)
        spent = {e.key: e.self_device_time_total if on_gpu else e.self_cpu_time_total for e in profiler.key_averages()}
        ranked = sorted(spent.items(), key=lambda item: -item[1])
        self._report.figures.setdefault("microseconds by kernel", []).append(dict(ranked[:40]))
        for name, taken in ranked[:_TOP_KERNELS]:
            self._report.say(f"    {taken / sum(spent.values()):5.1%}  {name[:90]}")


def _ours(config: Any, device: torch.device, report: Report, watch: Stopwatch) -> None:
    model, tokens, began = random_model(config, device, working_dtype(device)), tokens_on(device), time.monotonic()
    scorer = tuned(model, device, report)
    report.say(f"Compiling and those trials took {time.monotonic() - began:.0f} s")
    optimizer, compiled = Adam(scorer, 1e-6), _compiled_graphs()
    for name, sequences in batches(tokens, config.vocab_size).items():

        def step(sequences: list[Sequence] = sequences) -> None:
            accumulate(scorer, sequences, PolicyGradient(), optimizer.backward, Division(tokens))
            optimizer.step()

        watch.time(name, step, useful_flops(model, sequences), estimated_bytes(config, name_of(model.dtype), tokens))
        if name != "8 sequences":
            watch.top_kernels(step)
    report.say(f"{_compiled_graphs() - compiled} graphs were compiled after start-up")
    require(all(parameter.isfinite().all() for parameter in model.parameters()), "the weights are no longer finite")


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _plain(config: Any, device: torch.device, report: Report, watch: Stopwatch) -> None:
    """With the same optimizer, and logits only where a token is trained."""
    model = random_model(config, device, working_dtype(device)).train()
    optimizer = Adam(model, 1e-6)
    for name, sequences in batches(tokens_on(device), config.vocab_size).items():
        ids = torch.from_numpy(np.stack([sequence.paths[0].ids for sequence in sequences])).long().to(device)

        def step(ids: torch.Tensor = ids, trained: int = len(sequences[0])) -> None:
            logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=trained).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, -trained:].flatten())
            del logits
            optimizer.backward(loss)
            optimizer.step()

        for checkpointing in (False, True):
            model.gradient_checkpointing_enable() if checkpointing else model.gradient_checkpointing_disable()
            label = f"transformers{', recomputing' * checkpointing}, {name}"
            try:
                watch.time(label, step, useful_flops(model, sequences, share=False))
                break
            except torch.OutOfMemoryError:
                report.say(f"{label:42}out of memory")
            model.zero_grad()
            _free_memory(device)


def _free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _compare(shape: str, device: torch.device, report: Report) -> None:
    config = whole = config_of(shape if device.type == "cuda" else "tiny")
    if device.type == "cuda":
        room, layers = 0.9 * torch.cuda.mem_get_info()[0], whole.num_hidden_layers
        while layers > 1 and estimated_bytes(config, "bfloat16", tokens_on(device)) > room:
            layers -= 1
            config = config_of(shape, num_hidden_layers=layers)
    name = shape if device.type == "cuda" else "A tiny model"
    depth = f"{config.num_hidden_layers} of {whole.num_hidden_layers} layers"
    report.say(f"{name}, {depth}, {tokens_on(device):,} tokens of episodes in each optimizer step")
    watch = Stopwatch(device, report)
    _ours(config, device, report, watch)
    _free_memory(device)
    _plain(config, device, report, watch)


def small(device: torch.device, report: Report) -> None:
    _compare("Qwen3-0.6B", device, report)


def large(device: torch.device, report: Report) -> None:
    _compare("Qwen3-8B", device, report)
