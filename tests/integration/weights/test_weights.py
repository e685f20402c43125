import copy
import dataclasses
import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl.core.errors import RunError, Superseded, TransferFault
from rl.core.plugins import Plugin
from rl.weights import changes, delta, snapshot
from rl.weights import publisher as publishing
from rl.weights import receiver as receiving
from rl.weights.direct import Direct, Sender
from rl.weights.manifest import WeightManifest, relay_for
from rl.weights.naming import layout_of
from rl.weights.publisher import Publisher
from rl.weights.snapshot import DeviceSnapshot, checksum
from rl.weights.transports.base import Recipient
from tests.support import models
from tests.support.helpers import SECRET, publish

# As on another node than the learner's.
Receiver = functools.partial(receiving.Receiver, deltas="always")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(publishing, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(snapshot, "BUCKET_BYTES", 100_000)


def holds(receiver, version, model):
    return all(torch.equal(t, model.get_parameter(name)) for name, t in version.layout.tensors(receiver.buffer.tensor))


def test_weights_arrive_bit_for_bit_from_several_ranks_in_bounded_chunks():
    model, ranks = models.build(), [Publisher("127.0.0.1", SECRET) for _ in range(3)]
    layout = layout_of(model, torch.float32)
    parts = tuple(rank.publish(layout.share(index, 3), model.named_parameters()) for index, rank in enumerate(ranks))
    receiver = Receiver(SECRET)
    assert receiver.fetch(version := WeightManifest(0, layout, parts)) == layout.size
    assert holds(receiver, version, model)
    assert max(chunk.size for part in parts for chunk in part.chunks) == 4096
    assert all(0 < rank.bytes_sent < layout.size / 2 for rank in ranks)
    for rank in ranks:
        rank.close()


def test_only_changed_chunks_travel(publisher):
    model, receiver = models.build(), Receiver(SECRET)
    receiver.fetch(publish(publisher, model, 0))
    version = publish(publisher, models.perturb(model, 0, "model.norm"), 1)
    assert 0 < receiver.fetch(version) <= 2 * 4096
    assert holds(receiver, version, model)


def test_a_flipped_bit_is_caught(publisher):
    version = publish(publisher, models.build(), 0)
    publisher._snapshots[-1].buffer.tensor[5000] ^= 1
    with pytest.raises(RunError, match="failed their digest"):
        Receiver(SECRET).fetch(version)


def test_a_receiver_without_the_secret_gets_nothing(publisher):
    with pytest.raises(RunError, match="No weights arrived"):
        Receiver(bytes(32), timeout_s=0.3).fetch(publish(publisher, models.build(), 0))
    assert publisher.bytes_sent == 0


def test_waiting_for_a_dead_publisher_has_a_deadline(publisher):
    version = publish(publisher, models.build(), 0)
    publisher.close()
    with pytest.raises(RunError, match=r"for 0\.3 s"):
        Receiver(SECRET, timeout_s=0.3).fetch(version)


def test_a_slow_receiver_is_told_to_skip_to_the_newest(publisher):
    model, receiver = models.build(), Receiver(SECRET)
    versions = [publish(publisher, models.perturb(model, n), n) for n in range(3)]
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
    if coded is not None:
        delta.apply(old.view(np.uint8).data, coded, width)
        assert len(coded) < new.nbytes and old.tobytes() == new.tobytes()


def test_the_gpus_way_of_finding_changes_gives_the_hosts_result():
    random = np.random.default_rng(0)
    before = random.integers(-(2**15), 2**15, 5000, dtype=np.int16)
    after = np.where(random.random(5000) < 0.1, -before, before)
    for found, wanted in zip(changes._on_device(before, after, "cpu"), changes._on_host(before, after), strict=True):
        assert len(found) > 400 and (found == wanted).all()


@given(st.integers(0, 10_000), st.integers(1, 255))
def test_a_damaged_delta_writes_nothing_outside_its_chunk(position, flip):
    old, new = np.zeros(8192, np.uint8), np.zeros(4096, np.uint8)
    new[7::100] = 3
    coded = bytearray(delta.encode(old[:4096].data, new.data, 2))
    coded[position % len(coded)] ^= flip
    with suppress(ValueError):
        delta.apply(old[:4096].data, bytes(coded), 2)
    assert not old[4096:].any()


def nudged(publisher, masters, version):
    """A small update to float32 master weights, as the engines get it."""
    model = copy.deepcopy(models.perturb(masters, version, scale=1e-6)).bfloat16()
    return publish(publisher, model, version), model


def test_small_updates_travel_as_deltas_and_the_rest_in_full(publisher):
    masters, receiver = models.build(), Receiver(SECRET)
    size = receiver.fetch(nudged(publisher, masters, 0)[0])
    version, model = nudged(publisher, masters, 1)
    assert receiver.fetch(version) < size / 10 and holds(receiver, version, model)
    nudged(publisher, masters, 2)
    version, model = nudged(publisher, masters, 3)
    assert receiver.fetch(version) > 0.9 * size and holds(receiver, version, model)  # It was behind.
    version = publish(publisher, models.perturb(model, 0), 4)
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


def test_deltas_can_be_switched_off(publisher):
    masters, receiver = models.build(), Receiver(SECRET, deltas="never", shared_memory=False)
    size = receiver.fetch(nudged(publisher, masters, 0)[0])
    version, model = nudged(publisher, masters, 1)
    assert receiver.fetch(version) > 0.9 * size and holds(receiver, version, model)


@pytest.mark.parametrize(("full_s", "share"), [(10.0, 1.0), (0.5, 0.05)])
def test_deltas_are_asked_for_only_where_they_save_time(full_s, share):
    choice, used = delta.Choice("auto"), []
    for _ in range(102):
        used.append(choice.wants_deltas())
        choice.record(used[-1], 1000, 1.0 if used[-1] else full_s)
    assert used[:2] == [False, True] and np.mean(used[2:]) == pytest.approx(share, abs=0.01)


def test_on_the_learners_node_weights_are_copied_from_its_memory_and_elsewhere_sent(publisher):
    model, receiver = models.build(), receiving.Receiver(SECRET)
    receiver.fetch(version := publish(publisher, model, 0))
    assert holds(receiver, version, model) and publisher.bytes_sent == 0
    version = publish(publisher, models.perturb(model, 0), 1)
    (part,) = version.parts
    somebody_elses = part.place._replace(name="weights-of-another-node")
    receiver.fetch(dataclasses.replace(version, parts=(dataclasses.replace(part, place=somebody_elses),)))
    assert holds(receiver, version, model) and publisher.bytes_sent == version.layout.size


def test_memory_that_the_learner_has_overwritten_is_not_taken_for_the_old_version(publisher):
    model = models.build()
    versions = [publish(publisher, models.perturb(model, n), n) for n in range(3)]
    with pytest.raises(Superseded):
        receiving.Receiver(SECRET).fetch(versions[0])


@pytest.fixture
def ranks():
    ranks = [Publisher("127.0.0.1", SECRET) for _ in range(2)]
    yield ranks
    for rank in ranks:
        rank.close()


def published(ranks, model, transport=None):
    layout, parts = layout_of(model, torch.float32), []
    for index, rank in enumerate(ranks):
        share = layout.share(index, len(ranks))
        sender = transport and Sender(transport, DeviceSnapshot(share, "cpu"))
        parts.append(rank.publish(share, model.named_parameters(), sender))
    return WeightManifest(0, layout, tuple(parts))


def test_all_ranks_are_pulled_from_at_once_and_each_answers_on_several_threads(ranks, monkeypatch):
    """No chunk is answered before two are being made on each rank."""
    monkeypatch.setattr("rl.weights.server.THREADS", 2)
    model, meeting, met = models.build(), threading.Barrier(4), threading.Event()
    ranks[:] = [rank.close() or Publisher("127.0.0.1", SECRET) for rank in ranks]

    def held_back(find, *names):
        with suppress(threading.BrokenBarrierError):
            if not met.is_set():
                meeting.wait(2)
                met.set()
        meeting.reset()
        return find(*names)

    for rank in ranks:
        rank._find = functools.partial(held_back, rank._find)
    version, receiver = published(ranks, model), Receiver(SECRET, timeout_s=10)
    with ThreadPoolExecutor(1) as pool:
        fetching = pool.submit(receiver.fetch, version)
        has_met = met.wait(20)
        met.set()
        fetching.result()
    assert has_met and holds(receiver, version, model)


def test_a_checksum_sees_every_flipped_bit_and_swapped_words():
    data = torch.randint(256, (128,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    variants = [data, torch.cat([data[8:16], data[:8], data[16:]])]
    for bit in range(8 * len(data)):
        variants.append(data.clone())
        variants[-1][bit // 8] ^= 1 << bit % 8
    assert int(checksum(data)) not in {int(checksum(variant)) for variant in variants[1:]}


def collective(timeout_s):
    return Plugin("transport", "collective", {"timeout_s": timeout_s})


def ask_for_broadcasts(version, name, workers=1):
    engine, offers = Recipient(name, "process", workers, "cpu", "127.0.0.1"), [part.offer for part in version.parts]
    with closing(Receiver(SECRET)) as receiver:
        return Direct.request(version.layout, offers, engine, functools.partial(receiver.ask_transports, version))


def test_broadcasts_come_from_all_ranks_at_once_to_every_worker_and_a_dead_engine_holds_up_nobody(ranks):
    model = models.build()
    version = published(ranks, model, collective(60))
    ask_for_broadcasts(version, "dead")
    source, began = ask_for_broadcasts(version, "alive", workers=2), time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        by_worker = list(pool.map(lambda worker: dict(source.tensors(worker)), range(2)))
    assert time.monotonic() - began < 30
    for tensors in by_worker:
        torch.testing.assert_close(tensors, dict(model.named_parameters()), rtol=0, atol=0)
    second_ranks = {slot.name for slot in version.layout.share(1, 2)}
    is_second = [name in second_ranks for name in by_worker[0]]
    assert is_second != sorted(is_second)
    assert all(rank.bytes_sent < 1000 for rank in ranks)


def test_a_broadcast_that_is_damaged_or_never_sent_is_a_fault(ranks):
    version = published(ranks, models.build(), collective(2))
    ranks[1]._sender.snapshot.buffer[77] ^= 1
    with pytest.raises(TransferFault, match=r"1 of \d+ buckets") as damaged:
        dict((source := ask_for_broadcasts(version, "engine")).tensors())
    with pytest.raises(TransferFault) as unsent:
        dict(source.tensors())
    assert (damaged.value.lasting, unsent.value.lasting) == (False, True)
