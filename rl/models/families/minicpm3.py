"""MiniCPM3."""

from rl.models.families.base import Family


class MiniCpm3(Family):
    """Divides its last hidden state by a constant, which is the same as dividing its logits."""

    @property
    def logit_scale(self) -> float:
        return 1 / self.config.logits_scaling
