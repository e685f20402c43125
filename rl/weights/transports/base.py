"""What a transport must do. It only moves bytes: checksums, loading and the fallback to ZeroMQ are done for it.

To add one, write a subclass in one file, and name it as `file.py:Name` or in the entry points `rl.transports`. The
arguments of its `__init__` are its options. `ipc.py` is the shortest example.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rl.weights.snapshot import Bucket, DeviceSnapshot, Share


class Recipient(NamedTuple):
    """The engine that is about to load."""

    name: str
    process: str
    """Differs after a restart, which the name does not."""
    workers: int
    """How many tensor-parallel workers it has. Each of them receives every bucket."""
    device: str
    host: str


class Transport(ABC):
    """A way for weights to go from the learner's ranks to an engine's workers.

    A rank keeps one instance for the whole run. On the engine's side every call gets a new one, so a connection that
    should last belongs in a cache of the module.

    If a method raises, the engine gets that version and later ones over ZeroMQ. To give up on one version only, raise
    `TransferFault(cause, lasting=False)` from `receive`.
    """

    yields_new_tensors = False
    """Set this if nothing ever writes to a tensor that `receive` has yielded. It saves a copy of each."""

    @abstractmethod
    def offer(self, snapshot: DeviceSnapshot) -> Any:
        """On each rank, once for each version: makes the byte tensors in `snapshot.buckets()` available.

        Returns a ticket, which reaches `receive` as `share.ticket`. It passes through processes that have not imported
        the transport's file, so it must hold no instance of a class from there. Do not wait for engines here.
        """

    @abstractmethod
    def receive(self, shares: Sequence[Share], worker: int) -> Iterator[tuple[Bucket, Tensor]]:
        """In each of an engine's workers, while sampling is paused: yields every bucket of every share, with its bytes.

        There is a share for each rank. The order is free, and so is the device of the tensors.
        """

    def request(
        self, shares: Sequence[Share], engine: Recipient, ask: Callable[[bytes], list[bytes]]
    ) -> Sequence[Share]:
        """In the engine, before it pauses. Only for a transport whose ranks must know that an engine is listening.

        `ask` gives a message of up to 1,000 bytes to `answer` on every rank, and returns their answers. The result
        goes to `receive`, so this may give the shares new tickets.
        """
        return shares

    def answer(self, message: bytes, host: str) -> bytes:
        """On a thread of the rank at `host`, beside training. Returns up to 1,000 bytes, and must not wait."""
        raise NotImplementedError(f"{type(self).__name__} asks the ranks, but has no `answer`")
