"""Kept sets: the tokens that top-p and top-k left an engine to choose from, at each token of a reply.

The learner renormalises over the same sets. It cannot work them out again, because newer weights, and even rounding,
move their edges.
"""

from array import array
from dataclasses import dataclass, field

NUCLEUS_LIMIT = 1024
"""The `top_k` of training with `top_p` alone. A flat distribution's nucleus would be most of the vocabulary."""
GRAMMAR_LIMIT = 64
"""The `top_k` under a grammar alone. Every token of a string or of reasoning has a set of this size, so it is small."""
MAX_TOP_K = 8192


@dataclass
class KeptSets:
    """A set for each sampled token. They are the standard library's arrays, as the rest of a transcript is."""

    sizes: "array[int]" = field(default_factory=lambda: array("i"))
    """0 stands for the whole vocabulary."""
    ids: "array[int]" = field(default_factory=lambda: array("i"))
    """The sets, end to end."""

    @classmethod
    def of_lists(cls, sizes: list[int], ids: list[int]) -> "KeptSets":
        return cls(array("i", sizes), array("i", ids))

    @classmethod
    def untruncated(cls, tokens: int) -> "KeptSets":
        return cls(array("i", [0]) * tokens)

    def append(self, ids: bytes) -> None:
        """One more token's set, as 32-bit integers."""
        self.sizes.append(len(ids) // self.ids.itemsize)
        self.ids.frombytes(ids)

    def extend(self, later: "KeptSets") -> None:
        self.sizes.extend(later.sizes)
        self.ids.extend(later.ids)
