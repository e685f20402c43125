"""DeepSeek-V3 and R1."""

from typing import Any

from rl.models.families.base import Family


class DeepseekV3(Family):
    """transformers always routes it one way. vLLM reads the way from fields that only the published files have."""

    @property
    def vllm_arguments(self) -> dict[str, Any]:
        return {"hf_overrides": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}}
