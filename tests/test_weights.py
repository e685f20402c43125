import pytest
import torch

from rl.core.errors import RunError, Superseded
from rl.weights import publisher as publishing
from rl.weights.naming import layout_of
from rl.weights.publisher import Publisher
from rl.weights.receiver import Receiver
from rl.weights.release import Release
from tests import models
from tests.helpers import SECRET, release


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(publishing, "CHUNK_BYTES", 4096)


def holds(receiver, version, model):
    return all(torch.equal(t, model.get_parameter(name)) for name, t in version.layout.tensors(receiver.buffer.tensor))


def test_weights_arrive_bit_for_bit_from_several_ranks_in_bounded_chunks():
    model, ranks = models.build(), [Publisher("127.0.0.1", SECRET) for _ in range(3)]
    layout = layout_of(model, torch.float32)
    parts = tuple(rank.publish(layout.share(index, 3), model.named_parameters()) for index, rank in enumerate(ranks))
    receiver = Receiver(SECRET)
    assert receiver.fetch(version := Release(0, layout, parts)) == layout.size
    assert holds(receiver, version, model)
    assert max(chunk.size for part in parts for chunk in part.chunks) == 4096
    assert all(0 < rank.bytes_sent < layout.size / 2 for rank in ranks)
    for rank in ranks:
        rank.close()


def test_only_changed_chunks_travel(publisher):
    model, receiver = models.build(), Receiver(SECRET)
    receiver.fetch(release(publisher, model, 0))
    version = release(publisher, models.perturb(model, 0, "model.norm"), 1)
    assert 0 < receiver.fetch(version) <= 2 * 4096
    assert holds(receiver, version, model)


def test_a_flipped_bit_is_caught(publisher):
    version = release(publisher, models.build(), 0)
    publisher._snapshots[-1].buffer[5000] ^= 1
    with pytest.raises(RunError, match="failed their digest"):
        Receiver(SECRET).fetch(version)


def test_a_receiver_without_the_secret_gets_nothing(publisher):
    with pytest.raises(RunError, match="No weights arrived"):
        Receiver(bytes(32), timeout_s=0.3).fetch(release(publisher, models.build(), 0))
    assert publisher.bytes_sent == 0


def test_waiting_for_a_dead_publisher_has_a_deadline(publisher):
    version = release(publisher, models.build(), 0)
    publisher.close()
    with pytest.raises(RunError, match=r"for 0\.3 s"):
        Receiver(SECRET, timeout_s=0.3).fetch(version)


def test_a_slow_receiver_is_told_to_skip_to_the_newest(publisher):
    model, receiver = models.build(), Receiver(SECRET)
    versions = [release(publisher, models.perturb(model, n), n) for n in range(3)]
    with pytest.raises(Superseded):
        receiver.fetch(versions[0])
    receiver.fetch(versions[2])
    assert holds(receiver, versions[2], model)
