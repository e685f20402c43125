"""Top-k and then top-p, without sorting the whole vocabulary."""

import torch
from torch import Tensor


def likeliest(scores: Tensor, top_k: int, top_p: float | Tensor | None) -> tuple[Tensor, Tensor]:
    """The scores and ids of each row's `top_k` tokens, best first. Those beyond the nucleus score minus infinity.

    A tie for the last place is broken, so that no kept set is larger than `top_k`.
    """
    best, ids = scores.topk(top_k)
    if top_p is None:
        return best, ids
    probabilities = best.softmax(dim=-1)
    mass_before = probabilities.cumsum(dim=-1) - probabilities
    return best.masked_fill(mass_before >= top_p, -torch.inf), ids


def only(scores: Tensor, best: Tensor, ids: Tensor) -> Tensor:
    """`scores`, with minus infinity for all but what `likeliest` gave."""
    return torch.full_like(scores, -torch.inf).scatter_(-1, ids, best)
