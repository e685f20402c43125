"""Sequence parallelism on two ranks. With one GPU they share it, and talk over gloo instead of NCCL."""

import copy
import datetime
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import distributed

from benchmarks.gpu_check.learner import LIMITS, OBJECTIVE, plain_results, tuned
from benchmarks.gpu_check.report import Report, distance, require, working_dtype
from benchmarks.synthetic import config_of, random_groups, random_model
from benchmarks.timing import peak_allocated
from rl.core.sequences import Sequence
from rl.learner.parallel.sequence import ALONE, SequenceGroup
from rl.learner.scorer import Scorer
from rl.learner.step import Division, accumulate
from rl.weights.rendezvous import Rendezvous

_HOST, _TIMEOUT_S, _RANKS = "127.0.0.1", 300, 2
_LEAST_SAVING = 0.4


def _backward(scorer: Scorer, sequences: list[Sequence]) -> None:
    accumulate(scorer, sequences, OBJECTIVE, lambda loss, _: loss.backward(), Division(1 << 20))


def _gradients(device: torch.device, group: SequenceGroup, report: Report) -> None:
    model = random_model(config_of("tiny"), device, working_dtype(device), "eager")
    plain = copy.deepcopy(model).float()
    scorer = tuned(model, device, report, group=group, compiles=False)
    vocabulary = model.config.vocab_size
    batches = {"groups": random_groups(3, 4, 70, 45, vocabulary), "plain": random_groups(5, 1, 3, 150, vocabulary)}
    for name, sequences in batches.items():
        scorer.zero_grad()
        _backward(scorer, sequences)
        found = [parameter.grad.float() for parameter in model.parameters()]
        for gradient in found:
            distributed.all_reduce(gradient)
        _, wanted = plain_results(plain, sequences)
        report.within(f"{name}, relative error of the gradient", distance(found, wanted), LIMITS[model.dtype])


def _memory(device: torch.device, group: SequenceGroup, report: Report) -> None:
    """Of one long episode whose first half is a prompt, so that all its trained tokens begin on one rank."""
    config, tokens = config_of("tiny"), 1024
    if device.type == "cuda":
        config, tokens = config_of("Qwen3-0.6B", num_hidden_layers=8), 32768
    episode = random_groups(1, 1, tokens // 2, tokens // 2, config.vocab_size)
    peaks = []
    for ranks in (ALONE, group):
        model = random_model(copy.deepcopy(config), device, working_dtype(device))
        scorer = tuned(model, device, Report(), group=ranks, compiles=False)
        _backward(scorer, episode)  # Gradients are no activations, so they are allocated beforehand.
        peaks.append(peak_allocated(lambda scorer=scorer: _backward(scorer, episode), device))
    report.figures["peak bytes"] = peaks
    alone, shared = (peak / 1e6 for peak in peaks)
    report.say(f"Peak activations of {tokens:,} tokens: {alone:,.0f} MB alone, {shared:,.0f} MB on each of two ranks")
    require(shared <= (1 - _LEAST_SAVING) * alone, f"they fell by less than {_LEAST_SAVING:.0%}")


def _run_rank(at: Rendezvous, index: int, kind: str, report: Report) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    device, backend = torch.device(kind), "gloo"
    if torch.cuda.device_count() >= _RANKS:
        torch.cuda.set_device(index)
        backend = "nccl"
    timeout = datetime.timedelta(seconds=_TIMEOUT_S)
    store = at.store(index, _RANKS, timeout)
    distributed.init_process_group(backend, store=store, rank=index, world_size=_RANKS, timeout=timeout)
    group = SequenceGroup.join(_RANKS, _TIMEOUT_S)
    report.say(f"Two ranks over {backend}")
    _gradients(device, group, report)
    _memory(device, group, report)


def two_ranks(device: torch.device, report: Report) -> None:
    at = Rendezvous.open(_HOST)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        other = pool.submit(_run_rank, at, 1, device.type, Report())
        _run_rank(at, 0, device.type, report)
        other.result(_TIMEOUT_S)
