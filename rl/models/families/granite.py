"""IBM's Granite models, with and without experts."""

from rl.models.families.base import Family


class Granite(Family):
    """Divides its logits by a constant."""

    @property
    def logit_scale(self) -> float:
        return 1 / getattr(self.config, "logits_scaling", 1)
