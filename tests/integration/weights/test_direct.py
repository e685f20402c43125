"""What holds for any transport, however badly it is written."""

import functools
import pickle
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from rl.core.errors import TransferFault
from rl.core.plugins import Plugin
from rl.weights import snapshot
from rl.weights.direct import Direct, Sender
from rl.weights.layout import Layout
from rl.weights.manifest import WeightManifest
from rl.weights.receiver import Receiver
from rl.weights.transports.base import Recipient
from rl.weights.transports.ipc import IpcTransport
from tests.support.helpers import ROOT, SECRET

TENSORS = {f"tensor-{index}": torch.full((64,), float(index)) for index in range(3)}
LAYOUT = Layout.of([(name, (64,)) for name in TENSORS], torch.float32)


class Faulty(IpcTransport):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def request(self, shares, engine, ask):
        if self.fault == "unanswered":
            ask(b"hello")
        return shares[1:] if self.fault == "loses a rank" else shares

    def receive(self, shares, worker):
        first, *rest = super().receive(shares, worker)
        bucket, data = first
        if self.fault == "reuses memory":
            scratch = torch.empty_like(data)
            yield from ((bucket, scratch.copy_(data)) for bucket, data in [first, *rest])
            return
        yield from rest
        yield from {
            "leaves one out": [],
            "repeats one": rest[:1],
            "cuts one short": [(bucket, data[:-8])],
            "damages one": [(bucket, data + 1)],
        }[self.fault]


@pytest.fixture
def source_of(publisher, monkeypatch):
    monkeypatch.setattr(snapshot, "BUCKET_BYTES", 256)

    def source_of(transport):
        sender = transport and Sender(transport, snapshot.DeviceSnapshot(list(LAYOUT.slots), "cpu"))
        part = publisher.publish(list(LAYOUT.slots), TENSORS.items(), sender)
        with closing(Receiver(SECRET)) as receiver:
            ask = functools.partial(receiver.ask_transports, WeightManifest(0, LAYOUT, (part,)))
            return Direct.request(LAYOUT, [part.offer], Recipient("engine", "process", 1, "cpu", "127.0.0.1"), ask)

    return source_of


def faulty(fault):
    return Plugin("transport", f"{__name__}:Faulty", {"fault": fault})


@pytest.mark.parametrize(
    ("transport", "cause", "lasting"),
    [
        (faulty("leaves one out"), "1 of 3 buckets never arrived", True),
        (faulty("repeats one"), "a bucket twice", True),
        (faulty("cuts one short"), "a bucket of 256 bytes", True),
        (faulty("damages one"), "1 of 3 buckets failed their checksum", False),
        (faulty("raises"), "KeyError", True),
        (faulty("unanswered"), "has no `answer`", True),
        (faulty("loses a rank"), "shorter", True),
        (None, "it has no transport", True),
    ],
)
def test_each_mistake_is_a_transfer_fault(source_of, transport, cause, lasting):
    with pytest.raises(TransferFault, match=cause) as fault:
        dict(source_of(transport).tensors())
    assert fault.value.lasting == lasting


def test_a_transport_may_reuse_its_memory(source_of):
    torch.testing.assert_close(dict(source_of(faulty("reuses memory")).tensors()), TENSORS)


def test_a_users_transport_works_in_a_worker_that_has_never_seen_its_file(source_of, tmp_path):
    file = shutil.copy(ROOT / "tests/support/folder_transport.py", tmp_path / "mine.py")
    source = source_of(Plugin("transport", f"{file}:FolderTransport", {"folder": str(tmp_path)}))
    worker = "import pickle, sys; print([int(t[0]) for _, t in pickle.load(sys.stdin.buffer).tensors(1)])"
    output = subprocess.check_output([sys.executable, "-c", worker], input=pickle.dumps(source), cwd=ROOT, timeout=120)
    assert output.strip() == b"[0, 1, 2]"
