"""Each rank saves and loads its own shard, whatever the ranks, the ZeRO stage and the division of experts."""

import json

import numpy as np
import peft
import pytest
import torch

from rl.core.errors import RunError
from rl.core.sequences import Sequence
from rl.learner import checkpoint_files
from rl.learner.optimizer_state import MOMENTS
from rl.learner.storage import saved_policy, write_shards
from tests.integration.learner.test_zero import EPISODES, trained
from tests.support import models
from tests.support.helpers import plain_logprobs
from tests.support.runs import wait_for

KINDS = ("weights", *MOMENTS)
long = pytest.mark.long


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("mixture"), "qwen3_moe")


def state_of(ranks):
    return {kind: ranks.masters(kind) for kind in KINDS}


def save_in_small_blocks(rank, folder):
    """So that blocks are small beside these tensors, as real ones are beside a real model's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint_files, "BLOCK_BYTES", 2048)
        rank.save(folder)
        wait_for(rank.has_saved)


def save_in_turn(ranks, folder):
    """A rank that gathered anything would wait for the others, and time out."""
    for rank in ranks._ranks:
        rank.apply(save_in_small_blocks, folder)


def bytes_read(ranks, folder):
    """By each rank, less the indexes."""
    indexes = sum(path.stat().st_size for path in folder.glob("*.json"))
    return np.array(ranks.each(lambda rank, _: rank.load(folder))) - indexes


@pytest.mark.parametrize(
    "settings",
    [
        {"zero_stage": 2},
        {"zero_stage": 3, "expert_parallel": 2},
        pytest.param({"zero_stage": 0}, marks=long),
        pytest.param({"zero_stage": 0, "expert_parallel": 2}, marks=long),
        pytest.param({"zero_stage": 1}, marks=long),
        pytest.param({"zero_stage": 1, "dtype": "bfloat16", "expert_parallel": 2}, marks=long),
        pytest.param({"zero_stage": 3}, marks=long),
        pytest.param({"offload": "optimizer", "expert_parallel": 2}, marks=long),
        pytest.param({"offload": "all", "dtype": "bfloat16"}, marks=long),
    ],
    ids=str,
)
def test_each_of_two_ranks_writes_and_reads_half(two, mixture, tmp_path, settings):
    trained(two.start(mixture, **settings), 1, 1e-3)
    state, published = state_of(two), two.manifest(0).parts
    size = sum(tensor.nbytes for tensors in state.values() for tensor in tensors.values())

    save_in_turn(two, tmp_path)
    written = [sum(path.stat().st_size for path in tmp_path.glob(f"*-00{rank}-*")) for rank in range(2)]
    assert written == pytest.approx([size / 2] * 2, rel=0.01)

    trained(two, 1, 1e-3, first=1)
    read = bytes_read(two, tmp_path)
    if settings.get("zero_stage") != 0:  # There every rank holds, and so needs, all but the experts of others.
        assert read == pytest.approx([size / 2] * 2, rel=0.001)
    np.testing.assert_equal(state_of(two), state)
    assert [part.chunks for part in two.manifest(0).parts] == [part.chunks for part in published]
    np.testing.assert_equal({n: t.numpy() for n, t in saved_policy(tmp_path, state["weights"])}, state["weights"])


@pytest.mark.parametrize(
    ("writers", "before", "readers", "after"),
    [
        ("two", {"zero_stage": 2, "expert_parallel": 2}, "one", {}),
        pytest.param("two", {"critic": True}, "one", {"critic": True, "zero_stage": 1}, marks=long),
        pytest.param("one", {}, "two", {"zero_stage": 3, "expert_parallel": 2}, marks=long),
        pytest.param("two", {"zero_stage": 3}, "two", {"zero_stage": 0, "expert_parallel": 2}, marks=long),
        pytest.param("two", {"zero_stage": 0, "expert_parallel": 2}, "two", {"offload": "all"}, marks=long),
        pytest.param("two", {"zero_stage": 3}, "four", {"zero_stage": 2, "expert_parallel": 2}, marks=long),
        pytest.param("four", {"zero_stage": 3, "expert_parallel": 2}, "two", {"zero_stage": 1}, marks=long),
    ],
    ids=str,
)
def test_three_and_three_updates_equal_six_across_a_change_of_ranks(
    request, mixture, tmp_path, writers, before, readers, after
):
    writers, readers = request.getfixturevalue(writers), request.getfixturevalue(readers)
    start = writers.start(mixture, **before).masters()
    trained(writers, 3, 1e-3)
    saved = state_of(writers)
    save_in_turn(writers, tmp_path)
    unbroken = trained(writers, 3, 1e-3, first=3)

    read = bytes_read(readers.start(mixture, **after), tmp_path)
    if after.get("zero_stage") != 0:
        assert read.max() < 1.02 * 3 * sum(tensor.nbytes for tensor in start.values()) / len(read)
    np.testing.assert_equal(state_of(readers), saved)
    resumed = trained(readers, 3, 1e-3, first=3)
    error, move = (sum(np.abs(other[name] - unbroken[name]).sum() for name in start) for other in (resumed, start))
    assert error < move * 1e-3


def test_a_trained_tensor_that_the_model_lacks_is_not_dropped_in_silence(one, tiny, tmp_path):
    one.start(tiny, lora={"targets": ["q_proj", "v_proj"]}, critic=True).save(tmp_path)
    assert one.start(tiny, lora={"targets": ["q_proj", "v_proj"]}).load(tmp_path) > 0
    with pytest.raises(RunError, match=r"trained tensor policy\S*v_proj"):
        one.start(tiny, lora={"targets": ["q_proj"]}).load(tmp_path)


@pytest.mark.parametrize("targets", [[], ["q_proj", "down_proj"], ["gate_proj", "up_proj"]], ids=str)
def test_an_adapter_that_peft_put_on_experts_loads_from_format_1(one, tmp_path, targets):
    folder = models.save(tmp_path / "model", "glm4_moe")
    model, linear = models.load(folder), ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=targets or linear)
    peft.inject_adapter_in_model(config, model)
    adapter = {name: p.data.normal_(std=0.05) for name, p in model.named_parameters() if p.requires_grad}
    assert any(".experts." in name for name in adapter)
    write_shards(tmp_path, "weights", ((f"policy.model.{name}", tensor) for name, tensor in adapter.items()))
    (tmp_path / "learner.json").write_text(json.dumps({"updates": 0}))

    one.start(folder, lora={"rank": 4, "targets": targets}).load(tmp_path)
    (scored,) = one.score([Sequence.of_calls(EPISODES[0])], 1.0, False)
    one.export(tmp_path / "adapter")
    for expected in (model, peft.PeftModel.from_pretrained(models.load(folder), tmp_path / "adapter")):
        np.testing.assert_allclose(scored["logprobs"], plain_logprobs(expected, EPISODES[0]).detach(), atol=1e-4)


def test_format_1_loads_and_each_rank_reads_only_its_half_of_it(two, mixture, tmp_path):
    random = torch.Generator().manual_seed(0)
    parameters = dict(models.load(mixture).named_parameters())
    state = {kind: {n: torch.rand(p.shape, generator=random) for n, p in parameters.items()} for kind in KINDS}
    for kind, tensors in state.items():
        write_shards(tmp_path, kind, ((f"policy.model.{name}", tensor) for name, tensor in tensors.items()))
    (tmp_path / "learner.json").write_text(json.dumps({"updates": 3}))

    read = bytes_read(two.start(mixture, expert_parallel=2), tmp_path)
    assert read == pytest.approx([3 * 4 * sum(p.numel() for p in parameters.values()) / 2] * 2, rel=0.01)
    torch.testing.assert_close(dict(saved_policy(tmp_path, parameters)), state["weights"], rtol=0, atol=0)
    np.testing.assert_equal(state_of(two), {k: {n: t.numpy() for n, t in ts.items()} for k, ts in state.items()})
