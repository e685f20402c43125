"""Checking an engine's weights by their behaviour. A digest shows what arrived, but not what is in use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

# Varied, so that it reaches many experts, and ordinary, since noise is far larger on random tokens.
_TEXT = """The ferry left at dawn, and by noon the island was a grey line behind us. "How far?" asked Mira.
If 3x + 7 = 31, then x = 8, so the area is 64 square metres.
def median(values):
    return sorted(values)[len(values) // 2]
Le train part à midi. Der Zug ist pünktlich. 明天见。
Water boils at a lower temperature on a mountain, because"""
_TOKENS = 128
_MARGIN = 4
_LEAST = {"float32": 1e-4, "bfloat16": 0.02}
UNTRAINED_LIMIT = 0.3
"""Rounding explains no larger gap."""


def gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    mean = fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return mean if math.isfinite(mean) else math.inf


@dataclass
class Probe:
    """A fixed text that the learner and an engine both score, and how far apart they may be."""

    ids: list[int]
    least: float
    fixed: float | None = None
    untrained: list[float] | None = None
    """The learner's scores under the model as it is on disk."""

    @classmethod
    def of(cls, tokenizer: Any, max_seq_len: int, dtype: str, tolerance: float | None = None) -> "Probe":
        return cls(tokenizer.encode(_TEXT)[: min(_TOKENS, max_seq_len - 1)], _LEAST[dtype], tolerance)

    def tolerance(self, untrained: Sequence[float]) -> float:
        """From an engine's scores before its first update, so that a faulty update cannot widen it."""
        assert self.untrained
        return self.fixed or min(UNTRAINED_LIMIT, max(self.least, _MARGIN * gap(untrained, self.untrained)))
