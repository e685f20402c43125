"""Where a rank's part of a trained tensor lies."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Shard:
    """One rank's float32 elements of a trained tensor. There may be none."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    hidden: bool
    """Whether it is a hidden matrix."""
    span: range
    """Its elements of the whole flattened tensor."""
    own: range
    """The part of `span` that no other rank calls its own."""
    flat: Tensor
    """The tensor that it lies in, which has the gradient during a step."""
    offset: int
    partition: Tensor
    """The first parameter of the group in which DeepSpeed steps it. From stage 1 on, that is `flat`."""

    @property
    def role(self) -> str:
        return self.name.partition(".")[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def weights(self) -> Tensor:
        """A view."""
        return self.flat.data.view(-1).narrow(0, self.offset, len(self.span))

    def gradient(self) -> Tensor | None:
        """Only at stage 0 can there be none, for a tensor that took no part in the loss."""
        gradient = self.flat.grad
        return None if gradient is None else gradient.reshape(-1).narrow(0, self.offset, len(self.span))
