import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl.core.errors import RunError, Superseded
from rl.weights import delta
from rl.weights import publisher as publishing
from rl.weights.collective import Collective, Membership
from rl.weights.naming import layout_of
from rl.weights.publisher import Publisher
from rl.weights.receiver import Receiver
from rl.weights.release import Release, relay_for
from rl.weights.rendezvous import Rendezvous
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


SPECIAL = [0.0, -0.0, float("nan"), -float("nan"), float("inf"), -float("inf"), 1e-40, 1.0]


@given(st.sampled_from([torch.bfloat16, torch.float32]), st.integers(1, 3000), st.data())
def test_a_delta_restores_every_bit(dtype, size, data):
    """Changes are any bit patterns, and zeros of both signs, NaNs and infinities."""
    width = dtype.itemsize
    special = torch.tensor(SPECIAL).to(dtype).view(torch.uint8).numpy().view(f"<u{width}").tolist()
    bits = st.sampled_from(special) | st.integers(0, 256**width - 1)
    old = np.random.default_rng(size).choice(np.array(special, f"<u{width}"), size)
    new = old.copy()
    for index, value in data.draw(st.dictionaries(st.integers(0, size - 1), bits, max_size=40)).items():
        new[index] = value
    coded = delta.encode(old.view(np.uint8).data, new.view(np.uint8).data, width)
    assert coded is not None or size < 1000 or (old != new)[::61].mean() > 0.25
    assert coded is None or (
        len(coded) < new.nbytes and delta.decode(old.view(np.uint8).data, coded, width) == new.tobytes()
    )


@given(st.integers(0, 10_000), st.integers(1, 255))
def test_a_damaged_delta_raises_or_gives_a_chunk_of_the_right_size(position, flip):
    old, new = np.zeros(4096, np.uint8), np.zeros(4096, np.uint8)
    new[7::100] = 3
    coded = bytearray(delta.encode(old.data, new.data, 2))
    coded[position % len(coded)] ^= flip
    with suppress(ValueError):
        assert len(delta.decode(old.data, bytes(coded), 2)) == 4096
    assert not old.any()


def nudged(publisher, masters, version):
    """A small update to float32 master weights, as the engines get it."""
    model = copy.deepcopy(models.perturb(masters, version, scale=1e-6)).bfloat16()
    return release(publisher, model, version), model


def test_small_updates_travel_as_deltas_and_the_rest_in_full(publisher):
    masters, receiver = models.build(), Receiver(SECRET)
    size = receiver.fetch(nudged(publisher, masters, 0)[0])
    version, model = nudged(publisher, masters, 1)
    assert receiver.fetch(version) < size / 10 and holds(receiver, version, model)
    nudged(publisher, masters, 2)
    version, model = nudged(publisher, masters, 3)
    assert receiver.fetch(version) > 0.9 * size and holds(receiver, version, model)  # It was behind.
    version = release(publisher, models.perturb(model, 0), 4)
    assert receiver.fetch(version) == size and holds(receiver, version, model)  # Every element changed.


def test_a_fault_in_the_held_weights_is_repaired(publisher):
    masters, receiver = models.build(), Receiver(SECRET)
    receiver.fetch(nudged(publisher, masters, 0)[0])
    receiver.buffer.tensor[100] ^= 1
    version, model = nudged(publisher, masters, 1)
    receiver.fetch(version)
    assert holds(receiver, version, model)


def fetch_in_a_tree(receivers, version, absent=(), patience_s=20):
    addresses = [receiver.address for receiver in receivers]
    with ThreadPoolExecutor(len(receivers)) as pool:
        present = [index for index in range(len(receivers)) if index not in absent]
        return list(pool.map(lambda i: receivers[i].fetch(version, relay_for(addresses[:i], patience_s)), present))


def test_engines_relay_full_weights_and_deltas_so_the_learner_sends_each_once(publisher):
    masters, receivers = models.build(), [Receiver(SECRET) for _ in range(6)]
    for number in range(2):
        before, (version, model) = publisher.bytes_sent, nudged(publisher, masters, number)
        assert set(fetch_in_a_tree(receivers, version)) == {publisher.bytes_sent - before}
        assert all(holds(receiver, version, model) for receiver in receivers)
    assert publisher.bytes_sent < 1.1 * version.layout.size


@pytest.mark.parametrize("dead", [False, True])
def test_a_slow_or_dead_relay_holds_nobody_up(publisher, dead):
    receivers, (version, model) = [Receiver(SECRET) for _ in range(4)], nudged(publisher, models.build(), 0)
    if dead:
        receivers[0].close()
    fetch_in_a_tree(receivers, version, absent=[0], patience_s=0.3)
    assert all(holds(receiver, version, model) for receiver in receivers[1:])


def test_a_broadcast_reaches_every_member_and_a_broken_one_raises_in_time(publisher):
    model, at = models.build(), Rendezvous.open("127.0.0.1")
    sender, *members = (Collective(Membership(at, member, 3, "cpu", 5), "127.0.0.1") for member in range(3))
    receivers = [Receiver(SECRET) for _ in members]

    def broadcast(count):
        version = release(publisher, models.perturb(model, count), count)
        with ThreadPoolExecutor(3) as pool:
            pool.submit(sender.send, publisher, version.parts[0])
            for receiver in receivers:
                receiver.begin(version)
            pairs = list(zip(members, receivers, strict=True))[:count]
            return version, [pool.submit(member.receive, receiver, version.parts[0]) for member, receiver in pairs]

    version, results = broadcast(2)
    assert [result.exception() for result in results] == [None, None]
    assert all(holds(receiver, version, model) for receiver in receivers) and publisher.bytes_sent == 0
    version, (result,) = broadcast(1)
    assert isinstance(result.exception(), RuntimeError)
    receivers[0].fetch(version)
    assert holds(receivers[0], version, model)
