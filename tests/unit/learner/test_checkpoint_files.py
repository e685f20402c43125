"""The learner's files in a checkpoint, without a learner."""

import json

import pytest
import torch
import xxhash
from safetensors.torch import load_file

from rl.core.errors import RunError
from rl.learner import checkpoint_files
from rl.learner.checkpoint_files import CheckpointReader, CheckpointWriter, Piece

TENSORS = {"a": torch.arange(1000.0).view(10, 100), "b": -torch.arange(37.0)}
RANKS, BLOCK = 3, 64


def write(folder, rank):
    """Its third of each tensor. Short of memory, the writer waits for each file."""
    pieces = []
    for name, tensor in TENSORS.items():
        start, stop = (tensor.numel() * part // RANKS for part in (rank, rank + 1))
        pieces.append(Piece(name, tuple(tensor.shape), start, tensor.flatten()[start:stop]))
    writer = CheckpointWriter(lambda: False)
    writer.write(folder, {"weights": pieces}, rank, RANKS, updates=0)
    assert writer.is_done()


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_files, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(checkpoint_files, "FILE_BYTES", 1000)
    for rank in range(RANKS):
        write(tmp_path, rank)
    return tmp_path


@pytest.mark.parametrize("span", [range(1000), range(1), range(330, 340), range(5, 999), range(666, 1000)], ids=str)
def test_any_range_is_read_with_at_most_a_block_more_at_each_end(saved, span):
    reader = CheckpointReader(saved)
    indexes = reader.bytes_read
    assert reader.read("weights", "a", (10, 100), span).tolist() == list(span)
    assert 0 <= reader.bytes_read - indexes - 4 * len(span) < 2 * BLOCK


def test_the_files_are_safetensors_and_the_index_has_their_sizes_and_checksums(saved):
    files = json.loads((saved / "rank-001.json").read_text())["files"]
    assert list(files) == ["weights-001-000.safetensors", "weights-001-001.safetensors"]
    for name, entry in files.items():
        data = (saved / name).read_bytes()
        assert (entry["bytes"], entry["checksum"]) == (len(data), xxhash.xxh3_128_hexdigest(data))
    assert load_file(saved / "weights-001-001.safetensors")["b"].tolist() == TENSORS["b"][12:24].tolist()


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("weights-001-000.safetensors", lambda data: data[:-1] + b"\xff", "fails its checksum"),
        ("weights-001-000.safetensors", lambda data: data[:-4], "is cut short"),
        ("weights-002-000.safetensors", None, "is missing"),
        ("rank-002.json", None, "is missing"),
        ("rank-001.json", lambda data: data[:-9], "cannot be read"),
    ],
)
def test_damage_is_named_and_never_loaded(saved, name, change, fault):
    path = saved / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(RunError, match=f"is damaged: {name} {fault}"):
        CheckpointReader(saved).whole("weights", "a")


def test_a_checkpoint_of_another_model_is_refused(saved):
    reader = CheckpointReader(saved)
    with pytest.raises(RunError, match=r"saved with the shape \(10, 100\)"):
        reader.read("weights", "a", (100, 10), range(10))
    with pytest.raises(RunError, match="has no weights for c"):
        reader.whole("weights", "c")


def test_a_rank_whose_file_fails_writes_no_index(tmp_path):
    (tmp_path / "weights-000-000.safetensors").mkdir()
    writer = CheckpointWriter(lambda: True)
    writer.write(tmp_path, {"weights": [Piece("b", (37,), 0, TENSORS["b"])]}, 0, 1, updates=0)
    writer._thread.shutdown()
    with pytest.raises(OSError, match="weights-000-000"):
        writer.is_done()
    assert not (tmp_path / "rank-000.json").exists()
