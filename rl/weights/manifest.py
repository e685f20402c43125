"""The description of one version of the weights. It travels over Ray; the bytes follow separately."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from blake3 import blake3

from rl.weights.direct import Offer
from rl.weights.layout import Layout, Place

CHUNK_BYTES = 4 << 20


class Chunk(NamedTuple):
    """A run of the buffer's bytes, which is fetched and verified as one."""

    offset: int
    size: int
    digest: bytes


@dataclass(frozen=True)
class Part:
    """The chunks that one publisher serves."""

    address: str
    chunks: tuple[Chunk, ...]
    place: Place | None = None
    """Where processes on its node find the same bytes."""
    offer: Offer | None = None
    """How to get the same tensors by a transport, if it has one."""


@dataclass(frozen=True)
class WeightManifest:
    """All that an engine needs to fetch one version of the weights, and to verify it."""

    version: int
    layout: Layout
    parts: tuple[Part, ...]


class Relay(NamedTuple):
    """Another engine to fetch from, and how long to wait for it before asking the learner."""

    address: str
    patience_s: float


def relay_for(earlier: Sequence[str], patience_s: float) -> Relay | None:
    """The first engine to fetch a version asks the learner, and the others form a binary tree below it."""
    # Deeper engines wait longer, so that when one stalls only its own children turn to the learner.
    depth = (len(earlier) + 1).bit_length() - 1
    return Relay(earlier[(len(earlier) - 1) // 2], patience_s * depth) if earlier else None


def digest(data: memoryview) -> bytes:
    # Cryptographic, so that the digests from Ray's authenticated channel vouch for the bytes too.
    return blake3(data).digest()


def signature(secret: bytes, message: bytes) -> bytes:
    return blake3(message, key=secret).digest()
