"""The learner, with its fast paths on, against plain transformers in float32 on separate sequences."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu_check.report import Report, distance, name_of, require, working_dtype
from benchmarks.synthetic import PolicyGradient, config_of, random_groups, random_model
from rl.core.sequences import Sequence
from rl.learner.compiler import for_any_size
from rl.learner.fast_paths import FastPaths, speed_up
from rl.learner.head import Head
from rl.learner.parallel.sequence import ALONE, SequenceGroup
from rl.learner.scorer import Scorer
from rl.learner.step import Division, accumulate, score
from rl.learner.tree import Predictions
from rl.weights.adapters import add_adapter, peft_config

LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.08}
OBJECTIVE = PolicyGradient(temperature=0.7)
# On a CPU, the same graphs run without a C++ compiler.
TRACED = functools.partial(for_any_size, backend="aot_eager")


def tuned(
    model: Any,
    device: torch.device,
    report: Report,
    adapter: Any = None,
    trace: bool = False,
    group: SequenceGroup = ALONE,
    compiles: bool = True,
) -> Scorer:
    """A scorer as the learner has it. A fast path that gives way is a failure here."""
    scorer = Scorer(model, group=group)
    require(scorer.choose_attention() is None, "prefix trees are not in use")
    paths: FastPaths = speed_up(scorer, device, compiles=compiles and device.type == "cuda", adapter=adapter)
    if trace and device.type == "cpu":
        paths.layers(TRACED, adapter)
    require(not paths.warnings, "\n".join(paths.warnings))
    if paths.errors:
        report.say("At start-up, within: " + ", ".join(f"{name} {error:.1g}" for name, error in paths.errors.items()))
    return scorer


def plain_logprobs(model: Any, sequence: Sequence, temperature: float) -> Tensor:
    (path,) = sequence.paths
    ids, targets = (torch.from_numpy(array).long().to(model.device) for array in (path.ids, path.targets))
    logits = model(ids[None], use_cache=False).logits[0, targets - 1].float() / temperature
    return logits.log_softmax(dim=1).gather(1, ids[targets, None])[:, 0]


def plain_results(model: Any, sequences: list[Sequence]) -> tuple[Tensor, list[Tensor]]:
    """The log-probabilities, and the gradient of `OBJECTIVE`."""
    logprobs = torch.cat([plain_logprobs(model, sequence, OBJECTIVE.temperature) for sequence in sequences])
    slopes = np.concatenate([-sequence.fields["advantages"] * sequence.fields["weight"] for sequence in sequences])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return logprobs.detach(), list(torch.autograd.grad(logprobs, trained, torch.from_numpy(slopes).to(model.device)))


@contextmanager
def without_waiting(device: torch.device) -> Iterator[None]:
    """Raises at any operation that makes the host wait for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def _compare(plain: Any, scorer: Scorer, device: torch.device, report: Report) -> None:
    vocabulary, dtype = plain.config.vocab_size, scorer.head.weight.dtype
    scorer.head.chunk_logits = 100 * vocabulary
    batches = {"groups": random_groups(3, 4, 70, 45, vocabulary), "plain": random_groups(5, 1, 3, 150, vocabulary)}
    for name, sequences in batches.items():
        logprobs, gradients = plain_results(plain, sequences)
        scorer.zero_grad()
        accumulate(scorer, sequences, OBJECTIVE, lambda loss, _: loss.backward(), Division(600))
        found = [parameter.grad for parameter in scorer.policy.parameters() if parameter.requires_grad]
        scored = np.concatenate([outputs["logprobs"] for outputs in score(scorer, sequences, 0.7, Division(600))])
        label = f"{name} in {name_of(dtype)}"
        report.within(
            f"{label}, mean gap in log-probability",
            np.abs(scored - logprobs.cpu().numpy()).mean().item(),
            LIMITS[dtype],
        )
        report.within(f"{label}, relative error of the gradient", distance(found, gradients), LIMITS[dtype])
        with without_waiting(device):
            scorer([sequence.paths[0] for sequence in sequences], 0.7)["logprobs"].sum().backward()


def _pair(shape: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """A model, and the same weights in float32."""
    model = random_model(config_of(shape), device, dtype, "eager")
    return model, copy.deepcopy(model).float()


def trees(device: torch.device, report: Report) -> None:
    model, plain = _pair("tiny", device, torch.bfloat16)
    _compare(plain, tuned(model, device, report), device, report)


def float32(device: torch.device, report: Report) -> None:
    model, plain = _pair("tiny", device, torch.float32)
    _compare(plain, tuned(model, device, report, trace=True), device, report)


def caps(device: torch.device, report: Report) -> None:
    """A sliding window, soft caps on attention and on the logits, and activation checkpointing."""
    model, plain = _pair("tiny-capped", device, working_dtype(device))
    scorer = tuned(model, device, report)
    scorer.policy.checkpoint_activations()
    _compare(plain, scorer, device, report)


def lora(device: torch.device, report: Report) -> None:
    model = random_model(config_of("tiny"), device, working_dtype(device), "eager")
    settings: Any = SimpleNamespace(rank=8, alpha=16.0, targets=[], experts=False)
    adapter = peft_config(model, settings)
    add_adapter(model, adapter)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # It starts at zero, which would leave the other half without a gradient.
            torch.nn.init.normal_(parameter, std=0.03)
    _compare(copy.deepcopy(model).float(), tuned(model, device, report, adapter), device, report)


def head(device: torch.device, report: Report) -> None:
    """Against autograd in float64, with the entropy's gradient and with large logits."""
    rows = np.repeat(np.arange(300), 2)
    predictions = Predictions(np.arange(300), rows, np.arange(600) * 7 % 512, rows)
    model = random_model(config_of("tiny", initializer_range=0.3), device, torch.bfloat16)
    hidden = torch.randn(300, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    inputs = [hidden, model.lm_head.weight]
    slopes = torch.randn(600, device=device), torch.randn(300, device=device)
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    every = (exact[0] @ exact[1].T / 0.7).log_softmax(dim=1)
    wanted = every[predictions.rows, predictions.tokens], -(every.exp() * every).sum(dim=1)
    gradients = torch.autograd.grad(wanted, exact, [slope.double() for slope in slopes])
    for float32_logits, limit in ((False, 0.02), (True, 1e-5)):
        fused = Head(model, float32_logits)
        fused.chunk_logits = 70 * 512
        fused.fuse(for_any_size if device.type == "cuda" else None)
        found, label = fused(hidden, predictions, 0.7, True), "float32" if float32_logits else "bfloat16"
        report.within(f"{label} logits, relative error", distance(found, wanted), limit)
        report.within(
            f"{label} logits, that of the gradient",
            distance(torch.autograd.grad(found, inputs, slopes), gradients),
            0.05,
        )
