"""Ministral 3 and Devstral 2, the text decoders of the later Mistral 3 checkpoints."""

from typing import Any

from rl.models.families.base import Family


class Ministral3(Family):
    """Scales up the queries of distant positions. vLLM looks for that setting where Mistral's own format keeps it."""

    @property
    def vllm_arguments(self) -> dict[str, Any]:
        rope = self.config.rope_parameters
        scaling = {
            "beta": rope["llama_4_scaling_beta"],
            "original_max_position_embeddings": rope["original_max_position_embeddings"],
        }
        return {"hf_overrides": {"llama_4_scaling": scaling}}
