"""Random models and batches, and an optimizer for them. This needs only torch and transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from rl.algorithms.credit import weigh
from rl.core.sequences import Path, Sequence
from rl.learner.tree import build_tree
from rl.models.files import heads_of

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
_SHAPES = {
    "tiny": ("qwen3", (128, 256, 2, 4, 2, 32, 512, True)),
    "tiny-capped": ("gemma2", (128, 256, 2, 4, 2, 32, 512, True)),
    "SmolLM2-135M": ("llama", (576, 1536, 30, 9, 3, 64, 49152, True)),
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 28, 16, 8, 128, 151936, True)),
    "Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8, 128, 151936, False)),
}
_CAPS = {"sliding_window": 48, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}


def config_of(shape: str, **changes: Any) -> Any:
    kind, sizes = _SHAPES[shape]
    settings = dict(zip(_KEYS, sizes, strict=True)) | {"max_position_embeddings": 32768}
    settings |= {"initializer_range": 0.05} if shape.startswith("tiny") else {}
    return transformers.AutoConfig.for_model(kind, **settings | (_CAPS if kind == "gemma2" else {}) | changes)


def random_model(config: Any, device: torch.device, dtype: torch.dtype, attention: str = "sdpa") -> Any:
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).eval()


def random_groups(groups: int, size: int, prompt: int, reply: int, vocabulary: int) -> list[Sequence]:
    """Episodes that share their group's prompt and nothing else. All have an advantage."""
    random, sequences = np.random.default_rng(0), []
    for group, context in enumerate(random.integers(vocabulary, size=(groups, prompt), dtype=np.int32)):
        context[0] = group
        for sampled in random.integers(vocabulary, size=(size, reply), dtype=np.int32):
            sequences.append(Sequence([Path(np.append(context, sampled), np.arange(prompt, prompt + reply))]))
            sequences[-1].fill("advantages", random.normal())
            sequences[-1].fill("sampling_logprobs", -np.log(vocabulary))
    return weigh(sequences)


def useful_flops(model: Any, sequences: list[Sequence], share: bool = True) -> float:
    """Of tree nodes and trained logits, forward and backward, without padding, masked attention or recomputation."""
    tree, config = build_tree([path for sequence in sequences for path in sequence.paths], share), model.config
    layers = sum(parameter.numel() for parameter in model.base_model.layers.parameters() if parameter.dim() == 2)
    heads, _, size = heads_of(config)
    attention = 2 * heads * size * config.num_hidden_layers * int((tree.positions + 1).sum())
    head = config.hidden_size * config.vocab_size * len(tree.predictions.nodes)
    return 6.0 * (layers * len(tree) + head + attention)


@dataclass(frozen=True)
class PolicyGradient:
    """The plain one. The product's losses are plugins, which need pydantic."""

    temperature: float = 1.0
    entropy: float = 0.0

    @property
    def needs_entropy(self) -> bool:
        return bool(self.entropy)

    def __call__(self, tokens: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        gains = tokens["advantages"] * tokens["logprobs"] + self.entropy * tokens["entropy"]
        return -(gains * tokens["weight"]).sum(), {"gap": (tokens["logprobs"] - tokens["sampling_logprobs"]).abs()}


class Adam:
    """Clipped AdamW. For bfloat16 it keeps float32 master weights and gradients, as the learner's DeepSpeed does."""

    def __init__(self, module: torch.nn.Module, rate: float) -> None:
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._is_mixed = self._parameters[0].dtype != torch.float32
        self._masters = [p.detach().float() for p in self._parameters] if self._is_mixed else self._parameters
        self._adam = torch.optim.AdamW(self._masters, rate, weight_decay=0, fused=True)

    def backward(self, loss: Tensor, is_last: bool = True) -> None:
        loss.backward()
        for parameter, master in zip(self._parameters, self._masters, strict=True) if self._is_mixed else ():
            master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self._masters, 1.0)
        self._adam.step()
        self._adam.zero_grad()
        if self._is_mixed:
            torch._foreach_copy_(self._parameters, self._masters)
