"""GPT-2."""

from rl.models.families.base import Family


class Gpt2(Family):
    """vLLM's implementation takes no adapters."""

    vllm_has_lora = False
