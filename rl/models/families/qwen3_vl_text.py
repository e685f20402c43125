"""The text decoder of Qwen3-VL."""

from typing import Any

from rl.models.families.base import Family


class Qwen3VlText(Family):
    """Gives each token a position in time, height and width. For text the three are equal, which makes it Qwen3."""

    plain_type = "qwen3"

    def causal_config(self) -> Any:
        from transformers import AutoConfig

        fields = self.config.to_dict()
        del fields["model_type"]
        # `type` is the older name of `rope_type`, and may still say "mrope".
        rope = fields["rope_parameters"]
        fields["rope_parameters"] = {key: rope[key] for key in rope if not key.startswith("mrope") and key != "type"}
        return AutoConfig.for_model(self.plain_type, **fields)
