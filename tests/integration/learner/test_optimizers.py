"""Muon and users' optimizers on real DeepSpeed ranks, against the same optimizers in plain PyTorch."""

import json
import re

import numpy as np
import pytest
import torch

import rl
from rl.algorithms.credit import weigh
from rl.core.errors import UserError
from rl.core.sequences import Sequence
from tests.integration.learner.test_zero import trained
from tests.support import helpers, models
from tests.support.ranks import Fitting
from tests.support.runs import events, train_here

pytestmark = pytest.mark.gpu
long = pytest.mark.long
RATE = 1e-3
MUON = {"use": "muon", "ns_dtype": "float32"}  # In bfloat16 the iteration would magnify differences of rounding.
EXAMPLE = re.search(r"```python\n(# lion.py.*?)```", (helpers.ROOT / "docs/learner.md").read_text(), re.DOTALL)[1]


class Preconditioned(torch.optim.Optimizer):
    """Needs whole tensors, copies the weights when it is built, and keeps state in every place and shape."""

    def __init__(self, groups):
        super().__init__(groups, {"count": 0})
        for p in self.param_groups[0]["params"]:
            self.state[p] = {"anchor": p.detach().clone(), "Rows": [torch.zeros(len(p)).double().to(p.device)]}

    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for p in group["params"]:
            state, gradient = self.state[p], p.grad.view(len(p), -1)
            state["Rows"][0] += gradient.square().mean(dim=1)
            scale = (state["Rows"][0] / group["count"] + 1e-10).rsqrt().float()
            p.data = p.data.lerp(state["anchor"], 0.1) - group["lr"] * (gradient * scale[:, None]).view_as(p)


def preconditioned(groups):
    return Preconditioned(groups)


def regrouped(groups):
    """As is usual, by the number of dimensions, which a shard would not have."""
    (group,) = groups
    matrices, vectors = ([p for p in group["params"] if (p.dim() > 1) == wanted] for wanted in (True, False))
    spared = {"params": vectors, "weight_decay": 0.0, "lr": 3 * group["lr"]}
    return torch.optim.SGD([group | {"params": matrices}, group | spared], momentum=0.9)


def own(function):
    return f"{__name__}:{function.__name__}"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A mixture with odd sizes, so that shards are padded. Its weights are exact in bfloat16."""
    folder = tmp_path_factory.mktemp("small")
    sizes = {"hidden_size": 33, "moe_intermediate_size": 21, "head_dim": 8, "num_experts": 4}
    models.load(models.save(folder, "qwen3_moe", **sizes)).bfloat16().float().save_pretrained(folder)
    return folder


def sequences(seed):
    return weigh([Sequence.of_calls(calls) for calls in helpers.random_episodes(seed, 1)])


def gradients_then_step(rank, seed, rates):
    """The whole gradients that the optimizer is about to get."""
    rank.accumulate(sequences(seed), Fitting())
    parameters = rank.sharded.parameters.items()
    found = {
        name.removeprefix("policy.model."): rank.sharded.gradient(p).float().cpu().clone() for name, p in parameters
    }
    rank.sharded.step(rates)
    return {name: gradient.numpy() for name, gradient in found.items()}


def assert_steps_as(ranks, reference, first=0, updates=2, tolerance=1e-3, split=lambda name, tensor: [tensor]):
    """`reference` makes a plain optimizer for a tensor. It is given the learner's gradients."""
    start = ranks.masters()
    parameters = {name: [torch.nn.Parameter(part) for part in split(name, torch.tensor(start[name]))] for name in start}
    plain = {name: reference(name, parts) for name, parts in parameters.items()}
    for seed in range(first, first + updates):
        gradients = ranks.apply(gradients_then_step, seed, {"policy": RATE, "critic": RATE})
        for name, optimizer in plain.items():
            for part, gradient in zip(parameters[name], split(name, torch.tensor(gradients[name])), strict=True):
                part.grad = gradient
            if optimizer:
                optimizer.step()
    actual = ranks.masters()
    for name in filter(plain.get, plain):
        expected = torch.stack(parameters[name]).detach().view(start[name].shape).numpy()
        assert np.linalg.norm(actual[name] - expected) < tolerance * np.linalg.norm(expected - start[name]), name


def torchs_muon(name, parameters):
    if re.search("embed|head|norm", name):
        return torch.optim.AdamW(parameters, RATE, weight_decay=0.1)
    return torch.optim.Muon(parameters, RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")


def by_expert(name, tensor):
    return list(tensor) if ".experts." in name else [tensor]


def cases(*quick, slow):
    return [*quick, *(pytest.param(*case, marks=long) for case in slow if case not in quick)]


@pytest.mark.parametrize(
    ("count", "stage", "settings"),
    cases(
        ("one", 0, {}),
        ("two", 1, {"dtype": "bfloat16"}),
        ("two", 2, {"critic": True}),
        ("two", 3, {"dtype": "bfloat16", "lora": {"rank": 3}}),
        slow=[
            *[(count, stage, {}) for count in ("one", "two") for stage in range(4)],
            *[(count, stage, {"dtype": "bfloat16"}) for count in ("one", "two") for stage in (1, 2, 3)],
            *[(count, stage, {"lora": {"rank": 3}}) for count in ("one", "two") for stage in range(4)],
            *[("two", stage, {"expert_parallel": 2}) for stage in range(4)],
            *[("four", stage, {"expert_parallel": 2}) for stage in (0, 2, 3)],
            ("two", 2, {"sequence_parallel": 2}),
        ],
    ),
    ids=str,
)
def test_muon_is_torchs_muon_with_adamw_for_the_rest(request, small, count, stage, settings):
    ranks, muon = request.getfixturevalue(count), {"use": "muon", "ns_dtype": "bfloat16"}
    ranks.start(small, optimizer=muon, zero_stage=stage, weight_decay=0.1, max_grad_norm=0, **settings)
    assert_steps_as(ranks, torchs_muon, split=by_expert, tolerance=0.02)


def assert_moved_alike(actual, expected, start, tolerance=2e-3):
    for name in start:
        assert np.linalg.norm(actual[name] - expected[name]) <= tolerance * np.linalg.norm(expected[name] - start[name])


@pytest.fixture(scope="module")
def alone(one, small):
    """The weights before and after two clipped updates by Muon, on one rank without ZeRO."""
    return one.start(small, optimizer=MUON, max_grad_norm=0.1).masters(), trained(one, 2, RATE)


@pytest.mark.parametrize(
    ("count", "stage"), cases(("two", 0), ("two", 3), slow=[(c, s) for c in ("one", "two") for s in (1, 2, 3)])
)
def test_muon_gives_one_update_however_it_is_sharded(request, alone, small, count, stage):
    ranks, (start, expected) = request.getfixturevalue(count), alone
    actual = trained(ranks.start(small, optimizer=MUON, zero_stage=stage, max_grad_norm=0.1), 2, RATE)
    assert_moved_alike(actual, expected, start)
    for weights in ranks.each(lambda rank, _: rank.apply(model_weights)):
        np.testing.assert_equal(weights, actual)


def model_weights(rank):
    return {name: tensor.cpu().numpy().copy() for name, tensor in rank._tensors()}


def build_with_sub_groups(rank, spec):
    """`Ranks.spec` sets DeepSpeed's options itself. Real models have several sub-groups at stage 3."""
    spec.config.deepspeed["zero_optimization"]["sub_group_size"] = 3000
    rank.build(spec)
    assert len(rank.sharded.forward.optimizer.fp16_groups) > 3


@pytest.mark.parametrize("function", [preconditioned, regrouped])
def test_a_users_optimizer_steps_under_zero_3_as_in_plain_pytorch(two, small, function):
    settings = {"weight_decay": 0.1, "max_grad_norm": 0}
    two.apply(build_with_sub_groups, two.spec(small, optimizer=own(function), zero_stage=3, **settings))
    assert_steps_as(two, lambda _, parameters: function([{"params": parameters, "lr": RATE, "weight_decay": 0.1}]))


@pytest.mark.parametrize(
    ("optimizer", "writers", "before", "readers", "after"),
    cases(
        (MUON, "two", {"zero_stage": 3}, "one", {}),
        (own(preconditioned), "one", {}, "two", {"zero_stage": 2}),
        slow=[
            (MUON, "two", {"zero_stage": 0}, "two", {"zero_stage": 3, "expert_parallel": 2}),
            (MUON, "one", {"lora": True}, "two", {"lora": True}),
            (own(preconditioned), "two", {"zero_stage": 3}, "two", {"zero_stage": 0}),
            (own(regrouped), "two", {"zero_stage": 0}, "one", {"zero_stage": 3}),
            (own(regrouped), "one", {}, "two", {"offload": "all"}),
        ],
    ),
    ids=str,
)
def test_three_and_three_updates_equal_six(request, small, tmp_path, optimizer, writers, before, readers, after):
    writers, readers = request.getfixturevalue(writers), request.getfixturevalue(readers)
    start = writers.start(small, optimizer=optimizer, **before).masters()
    trained(writers, 3, RATE)
    writers.save(tmp_path)
    unbroken = trained(writers, 3, RATE, first=3)
    writers.load(tmp_path)
    np.testing.assert_equal(trained(writers, 3, RATE, first=3), unbroken)
    readers.start(small, optimizer=optimizer, **after).load(tmp_path)
    assert not readers.load_warnings()
    assert_moved_alike(trained(readers, 3, RATE, first=3), unbroken, start, 0.01)


def test_another_optimizer_keeps_the_weights_and_starts_afresh(one, small, tmp_path):
    saved = trained(one.start(small), 2, RATE)
    one.save(tmp_path / "adamw")
    assert "optimizer" not in json.loads((tmp_path / "adamw/rank-000.json").read_text())
    one.start(small, optimizer=own(preconditioned), max_grad_norm=0).load(tmp_path / "adamw")
    (warning,) = one.load_warnings()
    assert re.search("was AdamW .* is Preconditioned .* afresh", warning)
    np.testing.assert_equal(one.masters(), saved)
    assert_steps_as(one, lambda _, parameters: preconditioned([{"params": parameters, "lr": RATE}]))

    one.save(tmp_path / "own")
    one.start(small, max_grad_norm=0).load(tmp_path / "own")
    assert_steps_as(one, lambda _, parameters: torch.optim.AdamW(parameters, RATE, weight_decay=0))


def step_counts(rank):
    states = {holding.name: holding.stepper.state_of(holding.name) for holding in rank.sharded.optimizer.holdings()}
    return {(name.partition(".")[0], int(state["step"])) for name, state in states.items() if state}


@pytest.mark.parametrize(
    ("count", "settings"),
    cases(
        ("one", {}),
        ("two", {"zero_stage": 2}),
        ("two", {"zero_stage": 3}),
        slow=[
            ("two", {"zero_stage": 0}),
            ("two", {"zero_stage": 1}),
            ("two", {"zero_stage": 1, "dtype": "bfloat16"}),
            ("two", {"offload": "optimizer"}),
            ("two", {"offload": "all"}),
        ],
    ),
    ids=str,
)
def test_the_policys_first_update_after_a_warm_up_is_a_fresh_adams_first(request, small, tmp_path, count, settings):
    """The critic shares the policy's layers, which therefore have gradients throughout."""
    ranks = request.getfixturevalue(count)
    start = ranks.start(small, critic=True, weight_decay=0.1, max_grad_norm=0, **settings).masters()

    def counts():
        return set().union(*ranks.each(lambda rank, _: rank.apply(step_counts)))

    for seed in range(3):
        ranks.update(sequences(seed), Fitting(), {"critic": RATE})
        if seed == 1:
            ranks.save(tmp_path / "warming")
            ranks.load(tmp_path / "warming")
    moved = {name for name, weights in ranks.masters().items() if (weights != start[name]).any()}
    assert moved == {"critic.head.weight", "critic.head.bias"} and counts() == {("critic", 3)}

    def fresh(name, parameters):
        return None if name.startswith("critic.") else torch.optim.AdamW(parameters, RATE, weight_decay=0.1)

    assert_steps_as(ranks, fresh, first=3, updates=1)
    ranks.save(tmp_path / "warm")
    trained(ranks, 1, RATE)
    ranks.load(tmp_path / "warm")
    assert counts() == {("critic", 4), ("policy", 1)}


def test_the_example_in_the_docs_trains_and_resumes(project):
    (project / "lion.py").write_text(EXAMPLE)
    common = ["learner.optimizer=lion.py:lion", "learner.lr=1e-3", "rollout.max_staleness=0", "envs.toy.eval=null"]
    train_here(*common, "steps=4", "run_dir=unbroken")
    train_here(*common, "steps=2")
    assert "afresh" not in train_here(*common, "steps=4")
    assert list((project / "run").glob("checkpoints/*/learner/average-*"))
    unbroken, resumed = (models.load(rl.load_run(name).model).state_dict() for name in ("unbroken", "run"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)

    output = train_here(*common[1:], "learner.optimizer=muon", "steps=5")
    (event,) = events(project / "run", "optimizer")
    assert "was Lion (average)" in event["text"] and "afresh" in output


def test_a_broken_optimizer_is_refused_before_the_model_is_read(one, tmp_path):
    (tmp_path / "lion.py").write_text(EXAMPLE.replace('"memory"])', '"memroy"])'))
    with pytest.raises(UserError, match=r"failed in a step: KeyError: 'memroy' \(lion.py, line 19\)"):
        one.start(tmp_path / "no model", optimizer=f"{tmp_path}/lion.py:lion")
