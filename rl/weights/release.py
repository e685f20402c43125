"""The description of one version of the weights. It travels over Ray; the bytes follow over ZeroMQ."""

from dataclasses import dataclass
from typing import NamedTuple

from blake3 import blake3

from rl.weights.layout import Layout

CHUNK_BYTES = 4 << 20


class Chunk(NamedTuple):
    offset: int
    size: int
    digest: bytes


@dataclass(frozen=True)
class Part:
    """The chunks that one publisher serves."""

    address: str
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True)
class Release:
    version: int
    layout: Layout
    parts: tuple[Part, ...]


def digest(data: memoryview) -> bytes:
    # Cryptographic, so that the digests from Ray's authenticated channel vouch for the bytes too.
    return blake3(data).digest()


def signature(secret: bytes, message: bytes) -> bytes:
    return blake3(message, key=secret).digest()
