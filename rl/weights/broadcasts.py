"""How an engine asks a learner rank for a broadcast, and how the rank sends it.

An engine asks only when it is about to load. So a rank never waits for one that is dead or busy, and engines may come
and go.
"""

import dataclasses
import json
import logging
import threading
from typing import NamedTuple

import torch

from rl.weights.collective import Collective, Membership
from rl.weights.direct import DeviceSnapshot
from rl.weights.rendezvous import Rendezvous

log = logging.getLogger(__name__)

TIMEOUT_S = 60.0


class Asker(NamedTuple):
    name: str
    process: str
    """An engine that starts again keeps its name, and needs a new group."""
    workers: int
    timeout_s: float = TIMEOUT_S

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    def membership(self, answer: bytes, device: str) -> Membership:
        """Of its first worker, from the rank's answer."""
        return Membership(Rendezvous(**json.loads(answer)), 1, 1 + self.workers, device, self.timeout_s)


class _Line:
    """The group of this rank and one engine."""

    def __init__(self, asker: Asker, host: str, device: str) -> None:
        self.asker, self._host = asker, host
        self.membership = Membership(Rendezvous.open(host), 0, 1 + asker.workers, device, asker.timeout_s)
        self._group: Collective | None = None
        self._in_use = threading.Lock()
        # torch hands out streams in turn from one pool for each priority, and training's must not be among these.
        self._stream = torch.cuda.Stream(priority=-1) if device == "cuda" else None

    def send(self, buckets: list[torch.Tensor]) -> None:
        """For a thread of its own. The engine reports a failure, so here it is only logged."""
        try:
            with self._in_use, torch.cuda.stream(self._stream):
                self._group = self._group or Collective(self.membership, self._host)
                for bucket in buckets:
                    self._group.finish(self._group.start(bucket))
        except RuntimeError:
            log.exception("The broadcast of weights to %s failed", self.asker.name)


class Broadcaster:
    def __init__(self, host: str) -> None:
        self._host = host
        self._lines: dict[str, _Line] = {}

    def answer(self, request: bytes, snapshot: DeviceSnapshot) -> bytes:
        """Starts sending, and says where the group meets."""
        asker = Asker(*json.loads(request))
        if asker.name not in self._lines or self._lines[asker.name].asker != asker:
            self._lines[asker.name] = _Line(asker, self._host, snapshot.buffer.device.type)
        line = self._lines[asker.name]
        threading.Thread(target=line.send, args=(snapshot.buckets(),), name="broadcast", daemon=True).start()
        return json.dumps(dataclasses.asdict(line.membership.at) | {"listener": None}).encode()
