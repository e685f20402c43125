"""Qwen3.5 and its successors, with and without experts."""

import importlib.util
import sys

from rl.models.families.base import Family, Obstacle

_CPU_HEAD_SIZE = 128


class Qwen35(Family):
    """Most of its layers have linear attention, for which vLLM has one kernel on CPUs."""

    def before_vllm_starts(self) -> None:
        """vLLM's module for it imports an image processor that needs torchvision, though text never uses it."""
        if importlib.util.find_spec("torchvision"):
            return
        processors = "transformers.models.qwen2_vl.image_processing"
        sys.modules[f"{processors}_qwen2_vl"] = importlib.import_module(f"{processors}_pil_qwen2_vl")

        from vllm import ModelRegistry
        from vllm.model_executor.models import qwen3_5

        # Given only a name, vLLM would import the class in another process, which lacks that substitute.
        for model in (qwen3_5.Qwen3_5ForCausalLM, qwen3_5.Qwen3_5MoeForCausalLM):
            ModelRegistry.register_model(model.__name__, model)

    def vllm_obstacle(self, device: str, dtype: str) -> Obstacle | None:
        if device == "cpu" and {self.config.linear_key_head_dim, self.config.linear_value_head_dim} != {_CPU_HEAD_SIZE}:
            return Obstacle(f"on CPUs vLLM has linear attention only for heads of {_CPU_HEAD_SIZE}", "use a GPU")
        if dtype == "float32":
            return Obstacle("vLLM has no linear attention in float32", "set dtype=bfloat16")
        return None
