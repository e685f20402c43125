"""Outputs and gradients of the learner's parts on random inputs, for comparing a fast path with plain torch.

Every trial runs at two sizes, because training runs the code that takes any size. None touches the model's own
weights, which ZeRO-3 has divided among the ranks. What a trial compiles also serves the real model.
"""

import copy
import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from rl.core.sequences import Path
from rl.learner.attention import TreeAttention
from rl.learner.backbone import Backbone
from rl.learner.compiler import Compiler
from rl.learner.head import Head
from rl.learner.kernels import Kernel
from rl.learner.mixers import Rows
from rl.learner.tree import Predictions, Tree, build_tree
from rl.models.families import family_of
from rl.models.files import head_shapes
from rl.weights.adapters import add_adapter
from rl.weights.naming import full_shape

_VOCABULARY = 1000
_WINDOW = 200
_CHUNK = 170


def attention(
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    kernel: type[Kernel],
    shared: bool,
    has_sinks: bool = False,
    ranks: int = 1,
) -> list[Tensor]:
    """For each shape of head that the model has, with one rank's share of the heads."""
    family, results = family_of(config), []
    chunk = _CHUNK if "chunked_attention" in (getattr(config, "layer_types", None) or ()) else None
    reaches = [(None, chunk) if chunk else (_WINDOW, None), (None, None)]
    cases = itertools.product(head_shapes(config), zip(_trees(device, shared), reaches, strict=True))
    for (heads, key_heads, size), (tree, (window, chunk)) in cases:
        heads, key_heads = heads // ranks, math.lcm(key_heads, ranks) // ranks
        nodes = TreeAttention(tree, device, kernel)
        # Latent attention has larger queries and keys than values.
        key_size, value_size = getattr(config, "qk_head_dim", size), getattr(config, "v_head_dim", size)
        shapes = (heads, key_size), (key_heads, key_size), (key_heads, value_size)
        inputs = [_random((1, len(tree), *shape), device, dtype) for shape in shapes]
        sinks = [_random((heads,), device, dtype)] if has_sinks else []
        padding = (0, 0, 0, 0, 0, len(nodes.ids) - len(tree))
        query, key, value = (nn.functional.pad(tensor, padding).transpose(1, 2) for tensor in inputs)
        output = nodes(query, key, value, family.attention_scale, window, family.attention_cap, chunk, *sinks)
        results += _with_gradients(output[:, :, : len(tree)], inputs + sinks)
    return results


def mixers(real: Backbone, device: torch.device, layout: type[Rows]) -> list[Tensor]:
    """On a random copy of each kind. State that leaks fades within a few tokens, so one tree has only short paths."""
    short = build_tree([Path(np.full(3 + token % 4, token, np.int32), np.ones(1, int)) for token in range(40)])
    results = []
    for module in {type(mixer.module): mixer.module for mixer in real.mixers}.values():
        trial = _random_copy(module, device)
        for tree in (short, *_trees(device, shared=True)):
            hidden = _random((1, len(tree), real.config.hidden_size), device, real.model.dtype)
            results += _with_gradients(layout(tree, len(tree), device).mix(trial, hidden), [hidden])
    return results


def head(real: Head, device: torch.device, compiler: Compiler | None) -> list[Tensor]:
    vocabulary, narrow = full_shape(real.weight)[0], 64
    trial = _with_parameters(real, weight=_random((vocabulary, narrow), device, real.weight.dtype), bias=None)
    trial.fuse(compiler)
    results = []
    for count, temperature in zip((70 * _scale(device), 45 * _scale(device)), (1.0, 0.7), strict=True):
        rows, hidden = np.arange(count), _random((count, narrow), device, real.weight.dtype)
        predictions = Predictions(rows, rows, rows % vocabulary, rows)
        logprobs, entropy = trial.forward(hidden / 4, predictions, temperature, False)
        results += [entropy, *_with_gradients(logprobs, [hidden, trial.weight])]
    return results


def layer(real: Backbone, device: torch.device, adapter: Any, compiler: Compiler | None) -> list[Tensor]:
    """On a random model of one layer. With an adapter it has two, since the first one's input has no gradient."""
    config = copy.deepcopy(real.model.config)
    config.num_hidden_layers, config.vocab_size, config.pad_token_id = 2 if adapter else 1, _VOCABULARY, None
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = kinds[:1] * config.num_hidden_layers
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=real.model.dtype, attn_implementation="eager")
    if adapter:
        add_adapter(model, adapter)
    trial = Backbone(model).eval()
    trial.use_trees(True)
    trial.kernels = real.kernels
    parameters = [p for layer in layers_of(trial) for p in layer.parameters() if p.requires_grad and p.dim() == 2]
    for parameter in parameters:  # Half of a new adapter is zero, and would hide the other half.
        nn.init.normal_(parameter, std=0.02)
    compile_each(layers_of(trial), compiler)
    results = []
    for tree in _trees(device, shared=True):
        hidden, *gradients = _with_gradients(trial(tree), parameters)
        # Their rows' sums, since whole copies of a large layer's gradient would take gigabytes.
        results += [hidden, *(gradient.sum(dim=1, dtype=torch.float32) for gradient in gradients)]
    return results


def norms(real: list[nn.Module], device: torch.device, dtype: torch.dtype, compiler: Compiler | None) -> list[Tensor]:
    results = []
    kinds: dict[object, Any] = {(type(m), full_shape(p)): m for m in real for p in m.parameters()}
    for module in kinds.values():
        shape = full_shape(module.weight)
        trial = _with_parameters(module, weight=_random(shape, device, dtype))
        compile_each([trial], compiler)
        for count in (700 * _scale(device), 450 * _scale(device)):
            inputs = _random((1, count, *shape), device, dtype)
            results += _with_gradients(trial.forward(inputs), [inputs, trial.weight])
    return results


def layers_of(backbone: Backbone) -> list[nn.Module]:
    return [module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer)]


def compile_each(modules: Iterable[nn.Module], compiler: Compiler | None) -> None:
    """Only `forward`, so that DeepSpeed's hooks and activation checkpointing stay outside the compiled code."""
    for module in modules if compiler else ():
        module.forward = compiler(module.forward)  # type: ignore[misc]


def _scale(device: torch.device) -> int:
    """The compiler tunes a kernel for the size at which it first runs, so on a GPU that must be realistic."""
    return 8 if device.type == "cuda" else 1


def _trees(device: torch.device, shared: bool) -> list[Tree]:
    """Each spans several blocks of attention, and fills none evenly."""
    random, scale = np.random.default_rng(0), _scale(device)

    def tree(prompt_length: int, *lengths: int) -> Tree:
        prompt = random.integers(_VOCABULARY, size=prompt_length * scale)
        rows = [np.append(prompt, random.integers(_VOCABULARY, size=length * scale)) for length in lengths]
        return build_tree([Path(row.astype(np.int32), np.arange(1, len(row))) for row in rows], shared)

    return [tree(150, 290, 70, 90), tree(41, 230, 3)]


def _random(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, device=device, dtype=dtype))


def _with_gradients(output: Tensor, inputs: list[Any]) -> list[Tensor]:
    slopes = torch.randn(output.shape, device=output.device, dtype=output.dtype)
    return [output, *torch.autograd.grad(output, inputs, slopes)]


def _random_copy(module: nn.Module, device: torch.device) -> nn.Module:
    """With its own parameters, scaled to keep activations near 1, and none of DeepSpeed's hooks."""
    trial = copy.copy(module)
    nn.Module.__init__(trial)
    trial.training, trial._buffers = False, dict(module._buffers)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            shape = full_shape(parameter)
            values = torch.randn(shape, device=device, dtype=parameter.dtype) / math.sqrt(math.prod(shape[1:]))
            parameter = nn.Parameter(values)
        trial._parameters[name] = parameter
    trial._modules = {name: _random_copy(child, device) for name, child in module.named_children()}
    return trial


def _with_parameters(module: nn.Module, **parameters: nn.Parameter | None) -> Any:
    trial = copy.copy(module)
    trial._parameters = parameters
    return trial
