"""Meta's Llama 4."""

from typing import TYPE_CHECKING, Any

from rl.models.families.base import Family

if TYPE_CHECKING:
    from torch import Tensor


class Llama4(Family):
    """Scales up the queries of distant positions, which vLLM by default does only if it serves over 32,768 tokens."""

    @property
    def vllm_arguments(self) -> dict[str, Any]:
        return {"override_generation_config": {"attn_temperature_tuning": self.config.attn_temperature_tuning}}

    def for_vllm_adapter(self, name: str, tensor: "Tensor") -> "Tensor":
        """For its rotary kernel, vLLM reorders the outputs of queries and keys. It forgets those of an adapter."""
        if ".q_proj.lora_B." not in name and ".k_proj.lora_B." not in name:
            return tensor
        pairs = tensor.unflatten(0, (-1, self.config.head_dim // 2, 2))
        return pairs.transpose(1, 2).reshape(tensor.shape)
