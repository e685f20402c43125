"""Mixtures of experts: the gradient with replayed routing, and the speed of grouped products."""

import copy
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from benchmarks.gpu_check.learner import LIMITS, OBJECTIVE, plain_logprobs, tuned, without_waiting
from benchmarks.gpu_check.report import Report, distance, require, working_dtype
from benchmarks.synthetic import random_groups, random_model
from benchmarks.timing import peak_bytes, seconds
from rl.core.sequences import Sequence
from rl.learner.experts import group_products
from rl.learner.memory import GIB
from rl.learner.routing import without_routes
from rl.learner.step import Division, accumulate
from rl.weights.adapters import add_adapter, peft_config

_TINY = {
    "hidden_size": 128,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 512,
    "initializer_range": 0.05,
}
# Two of the 48 layers of Qwen3-30B-A3B, under a small head so that the time is theirs.
_LARGE = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 512,
}
_ROUNDS = 3


def _mixture(sizes: dict[str, Any], device: torch.device, lora_rank: int = 0) -> Any:
    config = transformers.AutoConfig.for_model("qwen3_moe", norm_topk_prob=True, **sizes)
    model = random_model(config, device, working_dtype(device), "eager")
    if lora_rank:
        settings: Any = SimpleNamespace(rank=lora_rank, alpha=2.0 * lora_rank, targets=[], experts=True)
        add_adapter(model, peft_config(model, settings))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # It starts at zero, which would leave the other half without a gradient.
                torch.nn.init.normal_(parameter, std=0.03)
    return model


def _give_routes(sequences: list[Sequence], config: Any) -> None:
    """Random ones that depend on the token, so that a group still shares its prompt. Expert 0 gets no token."""
    scores = np.random.default_rng(0).random((config.vocab_size, config.num_hidden_layers, config.num_experts - 1))
    by_token = np.sort(scores.argsort(axis=2)[:, :, : config.num_experts_per_tok] + 1, axis=2).astype(np.uint8)
    for sequence in sequences:
        (path,) = sequence.paths
        path.routes = by_token[path.ids[:-1]]


def _forced_gradient(plain: Any, sequences: list[Sequence]) -> list[Tensor]:
    """One sequence at a time, with a loop over the experts, and Qwen3's gate weights written out."""
    group_products(plain, False)
    for sequence in sequences:
        routes = torch.from_numpy(sequence.paths[0].routes).long().to(plain.device)
        handles = []
        for layer, recorded in zip(plain.model.layers, routes.unbind(dim=1), strict=True):

            def force(_: Any, __: Any, output: Any, recorded: Tensor = recorded) -> Any:
                logits, _, own = output
                chosen = torch.cat([recorded, own[-1:]])
                return logits, logits.gather(1, chosen).softmax(dim=1), chosen

            handles.append(layer.mlp.gate.register_forward_hook(force))
        slopes = torch.from_numpy(-sequence.fields["advantages"] * sequence.fields["weight"]).to(plain.device)
        plain_logprobs(plain, sequence, OBJECTIVE.temperature).backward(slopes)
        for handle in handles:
            handle.remove()
    return [parameter.grad for parameter in plain.parameters() if parameter.requires_grad]


def replay(device: torch.device, report: Report) -> None:
    """With grouped products and activation checkpointing, in full and with an adapter on the experts."""
    for label, lora_rank in (("in full", 0), ("with LoRA", 4)):
        model = _mixture(_TINY, device, lora_rank)
        sequences = random_groups(3, 4, 70, 45, model.config.vocab_size)
        _give_routes(sequences, model.config)
        wanted = _forced_gradient(copy.deepcopy(model).float(), sequences)
        scorer = tuned(model, device, report)
        scorer.policy.replay.attach(model)
        scorer.policy.checkpoint_activations()
        accumulate(scorer, sequences, OBJECTIVE, lambda loss, _: loss.backward(), Division(600))
        found = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
        report.within(f"{label}, relative error of the gradient", distance(found, wanted), LIMITS[model.dtype])
        counts = scorer.policy.replay.take_counts(device)
        require(counts["differing_routes"] > counts["routes"] / 2, "random routes were not counted as differing")
        with without_waiting(device):
            scorer([sequence.paths[0] for sequence in sequences], 0.7)["logprobs"].sum().backward()


def speed(device: torch.device, report: Report) -> None:
    """Forward and backward, without an optimizer. Replayed routes are spread evenly over the experts."""
    on_gpu = device.type == "cuda"
    sizes, tokens = (_LARGE, 16384) if on_gpu else (_TINY, 256)
    name = "Qwen3-30B-A3B" if on_gpu else "A tiny mixture"
    report.say(f"{name}, {sizes['num_hidden_layers']} layers, {tokens:,} tokens in 8 sequences")
    for label, lora_rank in (("in full", 0), ("LoRA of rank 16", 16)):
        model = _mixture(sizes, device, lora_rank)
        scorer = tuned(model, device, report, compiles=False)
        scorer.policy.replay.attach(model)
        routed = random_groups(8, 1, 1, tokens // 8, model.config.vocab_size)
        _give_routes(routed, model.config)
        cases = {
            "loop, replayed": (False, routed),
            "grouped, replayed": (True, routed),
            "grouped": (True, without_routes(routed)),
        }
        for case, (grouped, sequences) in cases.items():
            group_products(model, grouped)
            _time(f"{label}, {case}", scorer, sequences, tokens, device, report)


def _time(name: str, scorer: Any, sequences: list[Sequence], tokens: int, device: torch.device, report: Report) -> None:
    def step() -> None:
        scorer.zero_grad()
        accumulate(scorer, sequences, OBJECTIVE, lambda loss, _: loss.backward(), Division(tokens))

    step()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = [seconds(step, device) for _ in range(_ROUNDS)]
    rate, held = tokens / median(times), peak_bytes(device)
    report.figures[name] = {"tokens/s": rate, "seconds": times, "peak bytes": held}
    report.say(f"{name:42}{rate:9,.0f} tokens/s  peak {held / GIB:4.1f} GiB")
