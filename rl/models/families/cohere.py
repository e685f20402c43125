"""Cohere's Command and Aya models."""

from rl.models.families.base import Family


class Cohere(Family):
    """Multiplies its logits by a constant."""

    @property
    def logit_scale(self) -> float:
        return getattr(self.config, "logit_scale", None) or 1.0
