"""OpenAI's gpt-oss."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rl.models.families.base import Family

if TYPE_CHECKING:
    from torch import Tensor

_EXPERTS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


class GptOss(Family):
    """vLLM copies its sinks and stacked experts past the loaders that a reload watches, and would lose them."""

    vllm_copies_directly = frozenset({"sinks"})

    def for_vllm_reload(self, name: str, tensor: "Tensor") -> Iterator[tuple[str, "Tensor"]]:
        module, _, kind = name.rpartition(".")
        if not module.endswith(".experts"):
            yield name, tensor
            return
        for index, expert in enumerate(tensor):  # One at a time, they do go through those loaders.
            yield f"{module}.{index}.{_EXPERTS[kind]}", expert
